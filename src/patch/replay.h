#pragma once

#include "patch/group_cache.h"

namespace pulse {

// A failure to read or decode one link of a chain. Under the context codec a wrong base, or an
// earlier link, may be the true cause.
class LinkError : public Error {
 public:
  LinkError(const Error& cause, size_t link) : Error(cause), link_(link) {}
  [[nodiscard]] size_t link() const { return link_; }

 private:
  size_t link_;
};

// The weights at the end of a chain, decoded on demand: each window is read once, and takes all
// its patches while it is in cache. Nothing here checks a digest.
class Replay final : public Weights {
 public:
  // `base` has the tensors of the chain's start, and outlives this. It is null if there is no
  // start, or if only `blind_delta` and tensors with no ancestor are read.
  Replay(Chain chain, const Weights* base);
  ~Replay() override;

  [[nodiscard]] const Chain& chain() const { return chain_; }
  [[nodiscard]] const Weights* base() const { return base_; }
  [[nodiscard]] const LayoutPtr& layout() const override { return chain_.layout(); }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override;
  // Windows of this size make the best of the processor's cache, and of the cache of groups.
  [[nodiscard]] uint64_t window_bytes() const;

  // A chunk as one link stores it.
  struct Stored {
    const std::shared_ptr<const OpenGroup>& group;
    uint32_t number;
    codec::ChunkMode mode;
    uint64_t offset;  // In the window.
    uint32_t bytes;
  };

  // One thread's place and buffers. Its ranges begin on the grid, and end on it or at the tensor's
  // end.
  class Cursor {
   public:
    explicit Cursor(const Replay& replay) : replay_(&replay) {}

    // `out` may be the base's own memory. Appends to `base_extents`, if given, what it read there.
    void read(const Range& window, MutableByteView out, Extents* base_extents = nullptr);
    // Whether the last patch stores all of a cell's bytes.
    bool is_dense(const Range& cell);
    // How one cell differs from `before`, its ancestor's bytes. The views last until the cursor is
    // used again.
    codec::Changes delta(const Range& cell, ByteView before);
    // The same with no base, and so no CRCs. Throws kUnsupported if a patch needs the old weights.
    codec::Changes blind_delta(const Range& cell);

    // For decoding elsewhere: visits the chunks that one link has in a cell, if it has the tensor.
    void visit_chunks(size_t link, const Range& cell,
                      const std::function<void(const Stored&)>& visit);
    codec::Workspace& workspace();

   private:
    void trace(size_t tensor);
    template <typename Action>
    void for_each_chunk(size_t link, const Range& window, const Action& action);
    void apply_links(const Range& window, MutableByteView bytes);

    const Replay* replay_;
    std::unique_ptr<codec::Workspace> workspace_;
    std::optional<size_t> traced_;
    std::optional<size_t> ancestor_;
    size_t first_link_ = 0;         // The first that has the traced tensor.
    std::vector<uint64_t> starts_;  // Its position in each link from there.
    Scratch after_;
    std::vector<uint32_t> lanes_;
    std::vector<uint32_t> values_;
  };

  std::vector<Cursor> cursors(const RunOptions& run) const;

 private:
  Chain chain_;
  const Weights* base_;
  mutable GroupCache groups_;
  mutable std::mutex mutex_;
  mutable std::vector<Cursor> spare_cursors_;
};

// What one pass over a replay read and made.
struct ReplayProof {
  std::vector<uint64_t> crcs;  // Of each new tensor.
  Extents base;                // Whole tensors of the base, for read_digest to complete.
};

// Decodes everything, and hands each window to `write` from any thread. `place`, if given, says
// where in memory to decode a window.
ReplayProof replay_all(const Replay& replay, const RunOptions& run,
                       const std::function<void(const Range&, ByteView)>& write,
                       const std::function<uint8_t*(const Range&)>& place = nullptr);

// Throws kCorrupt unless the CRCs give `digest`, and `weights` have any SHA-256 that is named.
void check_result(const Weights& weights, std::span<const uint64_t> crcs, const Hash& digest,
                  const std::optional<Hash>& sha256, const RunOptions& run);

}  // namespace pulse
