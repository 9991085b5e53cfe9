#pragma once

#include <atomic>

#include "store/aws/s3_client.h"

namespace pulse::aws {

// Adapts uploads to the server, which it learns about from refusals. It adds a checksum if the
// bucket demands one, and drops If-None-Match if an S3 server does not support it. Threads may
// share it.
class Uploader {
 public:
  explicit Uploader(S3Client& client);

  // A created object never changes, so a CDN may cache it. An overwritten one is marked no-cache.
  [[nodiscard]] S3Call create_call(const std::string& key, ByteView body) const;
  static S3Call overwrite_call(const std::string& key, ByteView body);

  // One attempt. Pass the same `call` to a retry, which then asks before it resends a large body.
  S3Reply send(S3Call& call, const Cancel& cancel);

 private:
  // What the server does with If-None-Match.
  enum class Condition : uint8_t { kUnknown, kAccepted, kHonoured, kUnsupported };

  S3Reply send_adapted(S3Call call, const Cancel& cancel);
  void learn_condition(int status, bool was_sent);

  S3Client& client_;
  std::atomic<Condition> condition_;
  std::atomic<bool> needs_checksum_;
};

}  // namespace pulse::aws
