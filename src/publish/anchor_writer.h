#pragma once

#include "holder/mirror.h"
#include "publish/commit_queue.h"

namespace pulse {

// Makes anchors in the background, one at a time. It compresses the mirror at once, and uploads and
// records the result once the version is committed. Only the publisher's own thread calls it.
class AnchorWriter {
 public:
  // `log` is null except on the leading rank. All the arguments outlive the writer.
  AnchorWriter(const PublisherContext& context, CommitLog* log, const CommitQueue& queue);

  // `version` has just been added to the queue. The mirror must not change until `compression` is
  // done.
  void start(const PendingVersion& version, const Mirror& mirror);
  [[nodiscard]] const Task& compression() const { return compression_; }
  [[nodiscard]] const Task& upload() const { return upload_; }
  [[nodiscard]] bool is_busy() const { return !upload_.done(); }
  // Waits for the anchor, forgets it, and returns what it threw.
  std::exception_ptr finish(const Cancel& cancel);

  // Waits for the threads. Call it once the context's `stop` is cancelled.
  void join();

 private:
  struct Anchor {
    std::shared_ptr<Upload> upload;
    OpenBasePtr base;
    std::vector<std::string> names;
    Bytes read_from_base;  // For the leading rank. The compression sets it.
  };

  void compress(const Mirror::Slots& slots, Anchor& anchor) const;
  void send(const Anchor& anchor, const Task& compression, const Manifest& manifest,
            const LayoutPtr& layout);
  void yield_to_patches() const;

  const PublisherContext& context_;
  CommitLog* log_;
  const CommitQueue& queue_;
  Task compression_;
  Task upload_;
  Pool uploads_;
  Pool compressions_;
  Pool transfers_;
};

}  // namespace pulse
