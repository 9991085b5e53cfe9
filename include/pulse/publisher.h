#pragma once

#include "pulse/stream.h"

namespace pulse {

// How the ranks of a sharded trainer exchange messages. Each channel is used by one thread at a
// time, in the same order on every rank. Different channels are used at the same time. A failure
// throws Error. A call must also time out and throw if another rank never makes it, because a
// cancelled `close` makes no more calls but waits for the one in progress.
class Collective {
 public:
  enum class Channel : uint8_t { kForeground, kCommit, kAnchor };

  virtual ~Collective() = default;
  [[nodiscard]] virtual unsigned rank() const = 0;
  [[nodiscard]] virtual unsigned size() const = 0;
  // On rank 0, every rank's message in rank order; elsewhere nothing.
  virtual std::vector<Bytes> gather(Channel channel, Bytes message) = 0;
  // Rank 0's message, on every rank.
  virtual Bytes broadcast(Channel channel, Bytes message) = 0;
};

struct PublisherOptions {
  Codec codec = Codec::kContext;
  bool sha256 = false;  // Store the SHA-256 of all weights, which readers check. Not when sharded.
  std::optional<SigningKey> key;
  // The versions between anchors, which are full copies of the weights. With 0, an anchor is due
  // when the patches since the last one add up to its size, or when there are 256 of them.
  uint64_t anchor_every = 0;
  std::optional<Retention> retention;  // Empty keeps the stream's policy.
  bool collect_garbage = false;        // In the background, as versions commit.
  // A folder that keeps the writer's id and the mirror (a private copy of the last version's
  // weights) across restarts. Each rank takes a subfolder. If empty, they are kept in memory.
  std::filesystem::path state;
  std::filesystem::path spool;  // For uploads that wait. Default: `state`, $TMPDIR or /var/tmp.
  bool takeover =
      false;  // Replace another writer, even a running one, where that would be kFenced.
  // Promises that there is no other writer, so that a store without conditional writes can be used.
  bool single_writer = false;
  unsigned max_pending = 2;  // Versions that may wait for the store.
  // With `max_pending` versions waiting, skip a step and do not block.
  bool skip_when_behind = false;
  std::shared_ptr<Collective> collective;  // For a sharded trainer.
  unsigned threads = 0;
  Observer observer;
  bool skip_in_outage =
      false;  // Skip in place of blocking, but only while the store fails or is silent.
  // A model that workers already have: hf://ORG/NAME[@REVISION], a checkpoint, or STREAM@VERSION or
  // STREAM@PIN, which makes a fork. A new stream stores its full copies as patches on it, for as
  // long as that is smaller. For a stream that has versions, it only says where the base is.
  std::string base;
  // For Prometheus: HOST:PORT to listen on, or a file whose name ends in .prom. Only rank 0
  // exports.
  std::string metrics;
};

struct VersionOptions {
  std::optional<uint64_t> step;  // Default: the last step plus one.
  Metadata metadata;             // UTF-8, 16 KiB in all.
  bool anchor = false;           // Upload a full copy as well.
  bool full = false;             // Upload a full copy and no patch. It and later ones need no base.
  // Marks the run's final version. It is never skipped, and from this call on the publisher gives
  // up on an outage as soon as `close` would.
  bool last = false;
};

// Converts a checkpoint's floats of 16 bits or more as they are published.
struct Cast {
  std::optional<Dtype> dtype;     // BF16, F16 or F32. If empty, nothing is converted.
  std::vector<std::string> keep;  // Shell patterns for the names that stay as they are.
};

// What is published beside tensors that come from memory. In a sharded trainer, the side files are
// rank 0's, and the aliases are those of all ranks together.
struct Packaging {
  Aliases aliases;
  SideFiles side_files;
  std::string stem = "model";  // Of the safetensors files' names.
};

// The bytes [begin, end) of a tensor, in whole elements: the one range of it that this rank sends.
struct Shard {
  TensorInfo info;
  uint64_t begin = 0;
  uint64_t end = 0;
};

// Part of a shard, from byte `offset` of the tensor. A shard's pieces come in order, with no gap.
// Those that end on a multiple of 256 KiB give the same patch as one piece would.
struct Piece {
  Shard shard;
  uint64_t offset = 0;
  ByteView data;
};

// A version whose weights have been read. It may outlive its publisher.
class Receipt {
 public:
  struct Impl;
  explicit Receipt(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  struct Commit {
    VersionInfo info;
    Seconds upload{};  // From the end of reading to the commit.
  };

  // Until the commit, `bytes` leaves out the patch's index, and `time` is not set.
  [[nodiscard]] const VersionInfo& info() const;
  [[nodiscard]] Seconds encode_time() const;
  [[nodiscard]] bool starts_anchor() const;
  [[nodiscard]] bool done() const;
  // Returns once readers can see the version, or throws why they never will (or, if the publisher
  // gave up on the store, might not).
  Commit wait(const Cancel& cancel = {}) const;  // NOLINT(modernize-use-nodiscard)

 private:
  std::shared_ptr<Impl> impl_;
};

// What `publish_checkpoints` did with one checkpoint.
struct ArchivedCheckpoint {
  std::filesystem::path checkpoint;
  VersionInfo info;
  std::optional<Receipt> receipt;  // Empty if the stream already had it, as the version in `info`.
};

// One version that is being read, a batch at a time. It must end before its publisher is used
// again.
class Draft {
 public:
  struct Impl;
  explicit Draft(std::unique_ptr<Impl> impl);
  Draft(Draft&&) noexcept;
  Draft& operator=(Draft&&) noexcept;
  ~Draft();  // Abandons an unfinished draft.

  // Reads the pieces now. Threads work on 32 MiB each, so larger batches go faster.
  void add(std::span<const Piece> pieces);
  // The ranks' shards must cover each tensor exactly once. Any rank's failure throws on all.
  Receipt finish(const Packaging& packaging = {});
  // Publishes nothing. Other ranks' `finish` throws with `reason`.
  void abandon(const std::string& reason) noexcept;

  [[nodiscard]] Impl& impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// Writes versions to a stream, building on its newest. A call returns once it has read the weights.
// Uploads and commits go on in the background, in order, and are retried through any outage. A
// failure that retrying cannot cure is thrown by the next call, after which publishing can go on.
//
// From its first version until it closes, a publisher holds a lease that keeps other publishers off
// the stream. Use it from one thread at a time, and make the same calls on all ranks. In a forked
// child it can only be destroyed.
class Publisher {
 public:
  explicit Publisher(const Stream& stream, PublisherOptions options = {});
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  ~Publisher();  // Closes, and reports any failure as a warning.

  // Empty if the step was skipped.
  std::optional<Receipt> publish(std::span<const TensorView> tensors,
                                 const Packaging& packaging = {},
                                 const VersionOptions& version = {}, const Cancel& cancel = {});

  // A sharded trainer names the `shards` that it will add, so that on resuming it can rebuild them
  // from the stream and send a patch. Without them it resumes with a full version.
  std::optional<Draft> begin(const VersionOptions& version = {},
                             const std::optional<std::vector<Shard>>& shards = {},
                             const Cancel& cancel = {});

  // Publishes a checkpoint's files byte for byte unless they are cast, and waits for the commit.
  Receipt publish_checkpoint(const std::filesystem::path& checkpoint,
                             const VersionOptions& version = {}, const Cancel& cancel = {},
                             const Cast& cast = {});
  // Publishes checkpoints in the order of their steps, and calls `on_each` after each. It skips one
  // that a version already has, with the same step, weights and files.
  void publish_checkpoints(const std::vector<std::filesystem::path>& checkpoints,
                           const std::function<void(const ArchivedCheckpoint&)>& on_each,
                           const VersionOptions& version = {}, const Cancel& cancel = {},
                           const Cast& cast = {});

  // Waits for every upload, anchors included, and throws a failure that no call has thrown yet.
  void flush(const Cancel& cancel = {});
  // Flushes, and frees the mirror. It gives up on an outage after PULSE_STORE_PATIENCE, or five
  // minutes. Then, or if cancelled, it drops what has not been committed.
  void close(const Cancel& cancel = {});

  struct Impl;
  [[nodiscard]] Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

struct RevertOptions {
  std::optional<SigningKey> key;
  // The keys whose versions may be put back. With none, that is `key`'s, or for no key anyone's.
  Trust trust;
  bool takeover = false;  // Stop a running trainer at its next commit, where that would be kFenced.
  bool single_writer = false;
  std::filesystem::path seed;  // As for a reader.
  std::filesystem::path
      spool;  // For a copy of the weights, and downloads. Default: $TMPDIR or /var/tmp.
};

// Publishes an earlier version's weights, files, step and metadata again, as a patch on the newest.
VersionInfo revert(const Stream& stream, const Selector& version, const RevertOptions& options = {},
                   const RunOptions& run = {});

struct Detached {
  std::string base;             // What the stream was built on. Empty if it has no base.
  uint64_t uploaded_bytes = 0;  // 0 if it already stood alone.
};

// Stores a copy of the base model in the stream, so that every version can be restored from the
// stream alone. It makes no version, needs no key, and may run beside a trainer. `seed` says where
// the base is, as for a reader.
Detached detach(const Stream& stream, const std::filesystem::path& seed = {},
                const RunOptions& run = {});

}  // namespace pulse
