#pragma once

#include <mutex>

#include "base/pool.h"
#include "patch/encoder.h"
#include "stream/objects.h"
#include "stream/spool.h"

namespace pulse {

// One rank's objects for one patch or full copy, from the encoder to the store.
class Upload : public std::enable_shared_from_this<Upload> {
 public:
  struct Options {
    std::string folder;
    unsigned rank = 0;
    uint64_t object_bytes = 0;
    fs::path spool;
    Observer observer;
  };

  Upload(Stream stream, Options options, const Cancel& cancel);

  [[nodiscard]] const std::string& folder() const { return options_.folder; }
  [[nodiscard]] uint64_t bytes() const { return sealed_bytes_; }

  // Objects wait in the spool until this is called, which another thread may do while they are
  // added. `before_each` may hold one back.
  void start(Pool& pool, std::function<void()> before_each = nullptr);
  void add(EncodedGroup group);
  void seal();
  void cancel() const { stop_.cancel(); }

  // Waits for the objects, and describes them for `read_parts`. `names` are those of the tensors,
  // by the numbers that the groups use.
  Bytes finish(std::span<const std::string> names);

 private:
  struct Group {
    std::vector<Range> chunks;
    uint64_t bytes = 0;
  };
  struct Object {
    std::string name;
    std::vector<Group> groups;
    Spool::Item item;
    Task task;
    Hash hash{};
  };

  void send(Object& object);

  Stream stream_;
  Options options_;
  Cancel stop_;
  Spool spool_;
  std::mutex starting_;  // Between `start` and `seal`.
  Pool* pool_ = nullptr;
  std::function<void()> before_each_;
  std::vector<EncodedGroup> open_;
  uint64_t open_bytes_ = 0;
  std::deque<Object> objects_;
  std::atomic<uint64_t> sealed_bytes_ = 0;
  std::atomic<uint64_t> sent_bytes_ = 0;
};

// The index's parts, from every rank's description.
std::vector<Part> read_parts(const std::vector<Bytes>& messages, const Layout& layout, Codec codec);

}  // namespace pulse
