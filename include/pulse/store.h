#pragma once

#include <memory>

#include "pulse/cancel.h"
#include "pulse/tensor.h"

// The place that holds a stream's objects. Implement Store to keep a stream somewhere new.
namespace pulse {

struct ReadOptions {
  uint64_t max_bytes = 0;  // A larger object throws kCorrupt, without being read whole.
  bool fresh = false;      // Bypass the caches of a CDN or NFS, which may also hold "not found".
};

struct StoredObject {
  std::string key;
  uint64_t bytes = 0;
};

// A flat map from keys to bytes. Keys are relative, of [A-Za-z0-9._-] with '/' between parts.
// Threads may share a store. It retries transient faults a few times, and then throws kUnavailable.
// kDenied means that retrying is useless. A failure is never reported as an absent key. A reader
// never sees part of an object, and a write that has returned is durable and seen by every client.
// Objects have at most 64 MiB. Each call throws soon after its `cancel` is cancelled.
class Store {
 public:
  virtual ~Store() = default;

  // Empty if the key is absent.
  virtual std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                                   const Cancel& cancel) = 0;
  // The object's size, or empty if it is absent. Bypasses caches.
  virtual std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) = 0;

  // Writes only if the key is absent. False means that it is taken, perhaps by an earlier try of
  // this same call. After a throw the write may have landed, or may still land.
  [[nodiscard]] virtual bool create(const std::string& key, ByteView body,
                                    const Cancel& cancel) = 0;
  // Writes whether or not the key exists, and marks the object as not to be cached. With
  // `best_effort` it tries once, briefly, and never throws for a fault of the store.
  virtual void put(const std::string& key, ByteView body, bool best_effort,
                   const Cancel& cancel) = 0;
  // An absent key is no error.
  virtual void remove(const std::string& key, const Cancel& cancel) = 0;
  // Every object at any depth under `prefix`, which is empty or ends in '/', sorted by key.
  virtual std::vector<StoredObject> list(const std::string& prefix, const Cancel& cancel) = 0;

  // If false, create, put, remove and list throw kDenied.
  [[nodiscard]] virtual bool writable() const = 0;
  // For messages, and to tell stores apart: a URL that is the same in every process, and holds no
  // secret. Only a folder's starts with '/'.
  [[nodiscard]] virtual std::string describe() const = 0;
};

// A folder, s3://bucket/prefix, gs://bucket/prefix, hf://buckets/owner/bucket/prefix or, to read,
// http(s)://host/path. Makes no request and creates nothing.
std::shared_ptr<Store> open_store(const std::string& location);

// The conformance test. `first` and `second` are separate clients of one place, as two machines
// would have, and only `first` must be writable. Throws kUnsupported, with a line for each rule of
// Store that they break. It writes about 1,200 objects and 130 MiB under `doctor/`, and removes
// them.
void check_store(Store& first, Store& second, const Cancel& cancel = {});

}  // namespace pulse
