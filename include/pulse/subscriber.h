#pragma once

#include "pulse/stream.h"

namespace pulse {

// Where a follower tells others how it is doing. Neither place can hold it up or make it fail
// later.
struct Reporting {
  std::string place;  // A folder or bucket prefix for the report that `read_status` lists.
  std::string name;   // In that report and in the metrics. By default it starts with the host's.
  // For Prometheus: HOST:PORT to listen on, or a file whose name ends in .prom.
  std::string metrics;
};

struct ReaderOptions {
  Trust trust;
  // Start again from a stream that was recreated or rolled back, where that would be
  // kStreamReplaced.
  bool accept_new_stream = false;
  // Weights to start from: a checkpoint or hf://ORG/NAME[@REVISION], with tensors of the stream's
  // base model or of some version. For a fork, it may be the stream that it was forked from.
  std::filesystem::path seed;
  unsigned threads = 0;
  Observer observer;
  // A pin that takes the place of the newest version, for calls that select none.
  std::string channel;
  // Never take a version that has NaN or infinite weights. The newest without any stands in for the
  // newest, and a pin that names such a version counts as absent.
  bool skip_non_finite = false;
  Reporting reporting;
};

// A version that a reader has reached, and what reaching it took.
struct Arrival {
  VersionInfo info;
  std::optional<uint64_t> anchor;  // The full copy that it started from, if any.
  bool from_seed = false;
  bool repaired = false;  // What the reader held was found damaged.
  uint64_t patches = 0;
  uint64_t downloaded_bytes = 0;
  Seconds plan{};      // Reading manifests and indexes.
  Seconds download{};  // Until the last object came; it overlaps `apply`.
  Seconds apply{};
  Seconds commit{};  // Swapping a folder in.
  Seconds lag{};     // From the writer's commit to now, by the two machines' clocks.
};

// Keeps a folder at a version of a stream. The folder changes by one rename, and other files in it
// are kept. One thread at a time.
class Puller {
 public:
  Puller(const Stream& stream, const std::filesystem::path& folder, ReaderOptions options = {});
  Puller(const Puller&) = delete;
  Puller& operator=(const Puller&) = delete;
  ~Puller();

  // Brings the folder to the selected version, or throws and leaves it as it was; kNotFound if
  // there is no such version yet. The first call checks every byte and always reports. A later one
  // is empty if there was nothing to do, which costs about one request. It waits out an outage of
  // the store, until `cancel` ends it.
  std::optional<Arrival> pull(const Selector& selector = {}, const Cancel& cancel = {});

  // The version that an earlier pull left in the folder, if every byte is still right and `trust`
  // allows it. It makes no request to the store, so it fills in only the stream's id and the
  // version's number, step, time, digest and signer.
  std::optional<Arrival> recall(const Cancel& cancel = {});

  // The newest version that the store has shown.
  [[nodiscard]] std::optional<uint64_t> newest_version() const;

  struct Impl;
  [[nodiscard]] Impl& impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// A live model's weights in checkpoint layout, which a subscriber reads while it stages.
struct TargetTensor {
  TensorInfo info;
  ByteView data;  // If the bytes are in this process's memory, row-major.
  // Otherwise fills `out` from byte `offset`, up to 8 MiB at a time. Called from any thread.
  std::function<void(uint64_t offset, MutableByteView out)> read;
};

struct SparseChanges {
  std::vector<int64_t> indices;  // Flat element positions in the tensor, unsorted, none twice.
  Bytes values;                  // The new elements.
};

// A version that is downloaded and verified, ready to be written. It is valid until its subscriber
// stages again or is destroyed. After that, only `arrival` and `layout` may be called.
class Update {
 public:
  struct Impl;
  explicit Update(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] Impl& impl() const { return *impl_; }

  // How a tensor differs from the last committed update.
  enum class Change : uint8_t { kNone, kSparse, kWhole };

  [[nodiscard]] const Arrival& arrival() const;
  [[nodiscard]] const std::vector<TensorInfo>& layout() const;  // Sorted by name.
  [[nodiscard]] const Aliases& aliases() const;
  [[nodiscard]] SideFiles side_files() const;

  // Here and below, `tensor` is an index into `layout`.
  [[nodiscard]] Change change(size_t tensor) const;
  // A kSparse tensor's changes within its bytes [begin, end). Each bound is a multiple of 256 KiB,
  // or the tensor's end.
  [[nodiscard]] SparseChanges changes(size_t tensor, uint64_t begin, uint64_t end) const;
  // Whether `read` works on this tensor. With Base::kNone it works only on kWhole tensors.
  [[nodiscard]] bool readable(size_t tensor) const;
  // Reads the tensor's new bytes. With Base::kTarget they are made from the target's old bytes, so
  // read each 256 KiB of a tensor before overwriting it.
  void read(size_t tensor, uint64_t offset, MutableByteView out) const;
  // Whether two tensors have the same new bytes, so that a target may tie them.
  [[nodiscard]] bool same_bytes(size_t tensor, size_t other) const;

  // Writes the version into a model in memory, and commits. Nobody may use the model meanwhile. Its
  // names, dtypes and shapes must be the version's, or this throws before any write, but aliases
  // may be absent or untied. Every byte of the model is checked against the version: by `stage` if
  // that was given the same memory, and otherwise here. A tensor that differs is written in full
  // from the mirror. With no mirror, it throws kWrongBase.
  void apply_to(std::span<const MutableTensorView> target);
  // Says that the engine now holds this version. Without it the next update is whole.
  void commit();
  // Says that the update is no longer needed. A committed update then frees its downloads and
  // changes at once, and not at the next `stage`.
  void discard();

 private:
  std::shared_ptr<Impl> impl_;
};

struct SubscriberOptions {
  enum class Base : uint8_t {
    kMirror,  // Its own copy of the weights.
    kTarget,  // The weights given to `stage`.
    kNone,    // Needs the values codec, and only `apply_to` checks the digest.
  };

  ReaderOptions reader;
  Base base = Base::kMirror;
  std::filesystem::path mirror;  // A folder that keeps the mirror across restarts; else memory.
  std::filesystem::path spool;   // For downloads. Default: `mirror`, $TMPDIR or /var/tmp.
  Seconds poll{0.25};
  // The most memory for decoded changes, past which tensors are kWhole. With 0, a tensor is
  // kWhole only if its changes would be larger than it is.
  uint64_t stage_bytes = 0;
};

// Follows a stream for an engine that keeps serving while the next version is staged. One thread at
// a time.
class Subscriber {
 public:
  explicit Subscriber(const Stream& stream, SubscriberOptions options = {});
  Subscriber(const Subscriber&) = delete;
  Subscriber& operator=(const Subscriber&) = delete;
  ~Subscriber();

  // Waits for the selected version, or with no selector for any newer than the last committed, or
  // for the channel to move.
  // It waits out an outage of the store too. Empty if `timeout` ends either wait; 0 looks once. A
  // download goes on past it while bytes arrive, and one that is cut off resumes at the next call.
  // `target` is the model that will be written, which Base::kTarget needs, and which with any base
  // is checked now and not in `apply_to`. It is only read, and must outlive the update.
  std::optional<Update> stage(const Selector& selector = {}, std::optional<Seconds> timeout = {},
                              std::vector<TargetTensor> target = {}, const Cancel& cancel = {});

  // The version that the engine holds: empty before the first commit, and after a failed write.
  [[nodiscard]] std::optional<uint64_t> version() const;
  // Says that the engine lost or reloaded its weights. The next `stage` does not wait for a newer
  // version, and what it gives does not build on the last commit.
  void invalidate();

  struct Impl;
  [[nodiscard]] Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace pulse
