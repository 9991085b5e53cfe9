#pragma once

#include <mutex>

#include "base/pool.h"
#include "patch/encoder.h"
#include "publish/context.h"
#include "stream/objects.h"
#include "stream/spool.h"

namespace pulse {

// One rank's objects for one patch or full copy, from the encoder to the store.
class Upload : public std::enable_shared_from_this<Upload> {
 public:
  struct Settings {
    std::string folder;         // The objects go under data/`folder`/.
    uint64_t object_bytes = 0;  // An object is closed once it has this size.
    fs::path spool;
    Observer observer;
    Cancel stop;
    unsigned rank = 0;
  };
  Upload(Stream stream, Settings settings);
  Upload(const PublisherContext& context, std::string folder, uint64_t object_bytes)
      : Upload(context.retrying, {std::move(folder), object_bytes, context.options.spool,
                                  context.options.observer, context.stop, context.ranks.rank()}) {}

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] uint64_t bytes() const { return closed_bytes_; }

  // Starts sending. Until then, objects wait in the spool. Another thread may call this while
  // groups are being added. `before_each` runs before each object is sent, and may delay it.
  void start(Pool& pool, std::function<void()> before_each = nullptr);
  void add(EncodedGroup group);
  // Ends the object that groups are being added to.
  void close_object();
  void cancel() const { stop_.cancel(); }

  // Waits for the objects, and describes them for `store_index`. `names` are those of the tensors,
  // by the numbers that the groups use.
  Bytes finish(std::span<const std::string> names);
  // On the leading rank: uploads the index of all ranks' objects. `descriptions` are what `finish`
  // returned on each. `base` is null for a full copy. If that builds on the stream's base model,
  // `changed_from_model` is set.
  [[nodiscard]] Payload store_index(const Manifest& manifest, const Layout* base,
                                    const Layout& layout, const std::vector<Bytes>& descriptions,
                                    std::optional<uint64_t> changed_from_model,
                                    const Cancel& cancel) const;

  // On the leading rank, after `start`: sends the version's list of CRCs alongside the objects and
  // the index, so that the commit waits no longer for it.
  void send_crc_list(std::span<const uint64_t> crcs);
  void wait_for_crc_list() const { crc_list_.wait(stop_); }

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
  Observer observer_;
  unsigned rank_;
  std::string folder_;
  uint64_t object_bytes_;
  Cancel stop_;
  Spool spool_;
  std::mutex starting_;  // Lets `start` and `close_object` run on different threads.
  Pool* pool_ = nullptr;
  std::function<void()> before_each_;
  std::vector<EncodedGroup> open_;
  uint64_t open_bytes_ = 0;
  std::deque<Object> objects_;
  Task crc_list_;
  std::atomic<uint64_t> closed_bytes_ = 0;
  std::atomic<uint64_t> sent_bytes_ = 0;
};

}  // namespace pulse
