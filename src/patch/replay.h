#pragma once

#include "patch/group_cache.h"
#include "patch/subset.h"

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

// The weights at the end of a chain, decoded on demand. Each piece of the base is read once, and
// all patches are applied to it while it is in the processor's cache. Nothing here verifies a
// digest.
class Replay final : public Weights {
 public:
  // `base` has the tensors of the chain's start, and outlives this. It is null if the chain has no
  // start. It may also be null if the caller only uses `changes_without_base`, and reads only
  // tensors that have no ancestor. Passes over the replay leave out the tensors that are not in
  // `subset`, and neither the base nor the patches need have their bytes.
  Replay(Chain chain, const Weights* base, SubsetPtr subset = nullptr);
  ~Replay() override;

  [[nodiscard]] const Chain& chain() const { return chain_; }
  [[nodiscard]] const Weights* base() const { return base_; }
  [[nodiscard]] const SubsetPtr& subset() const { return subset_; }
  // Each tensor's CRC, from extents that cover those of the subset.
  [[nodiscard]] std::vector<uint64_t> crcs_from(Extents decoded) const;
  [[nodiscard]] const LayoutPtr& layout() const override { return chain_.layout(); }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override;
  // The size of piece that makes the best use of the processor's cache and of the GroupCache.
  [[nodiscard]] uint64_t piece_bytes() const;
  // Frees the groups that reads have opened. A later read opens them again.
  void close_groups() const { groups_.clear(); }

  // A chunk as one link stores it.
  struct Stored {
    const std::shared_ptr<const OpenGroup>& group;
    uint32_t number;
    codec::ChunkMode mode;
    uint64_t offset;  // From the start of the range being read.
    uint32_t bytes;
  };

  // Decodes for one thread, with buffers of its own. Each range must start at the edge of a cell,
  // and end at one or at the tensor's end.
  class Cursor {
   public:
    explicit Cursor(const Replay& replay) : replay_(&replay) {}

    // `out` may be the base's own memory. If `base_extents` is given, it gets the CRC of the old
    // bytes.
    void read(const Range& piece, MutableByteView out, Extents* base_extents = nullptr);
    // Whether the last patch stores the cell dense: all of its new bytes, and not a list of
    // changes.
    bool is_dense(const Range& cell);
    // How one cell differs from `before`, its ancestor's bytes. The views last until the cursor is
    // used again.
    codec::Changes changes_from(const Range& cell, ByteView before);
    // The same without the old bytes, and so without CRCs. Throws kUnsupported if a patch needs
    // them.
    codec::Changes changes_without_base(const Range& cell);

    // For decoding on a GPU: visits the chunks that one patch stores for a cell. It visits none if
    // the tensor is added by a later patch.
    void visit_chunks(size_t link, const Range& cell,
                      const std::function<void(const Stored&)>& visit);
    codec::Workspace& workspace();

   private:
    void trace(size_t tensor);
    template <typename Action>
    void for_each_chunk(size_t link, const Range& piece, const Action& action);
    void apply_links(const Range& piece, MutableByteView bytes);

    const Replay* replay_;
    std::unique_ptr<codec::Workspace> workspace_;
    std::optional<size_t> traced_;
    std::optional<size_t> ancestor_;
    const BaseTensors::Entry* base_tensor_ = nullptr;  // It stands in for an ancestor.
    size_t first_link_ = 0;  // The first link that has the tensor `traced_`.
    // That tensor's offset in the weights, for each link from there.
    std::vector<uint64_t> starts_;
    Scratch after_;
    std::vector<uint32_t> lanes_;
    std::vector<uint32_t> values_;
  };

  std::vector<Cursor> cursors(const RunOptions& run) const;

 private:
  Chain chain_;
  const Weights* base_;
  SubsetPtr subset_;
  mutable GroupCache groups_;
  mutable std::mutex mutex_;
  mutable std::vector<Cursor> spare_cursors_;
};

// The CRCs that one pass over a replay has computed.
struct ReplayCrcs {
  std::vector<uint64_t> crcs;  // Of each new tensor.
  Extents base;  // Of those tensors of the base that the pass read. `read_digest` reads the rest.
};

// Decodes every wanted tensor, and passes each piece to `write`, from any thread. `place`, if
// given, says where in memory to decode a piece.
ReplayCrcs replay_all(const Replay& replay, const RunOptions& run,
                      const std::function<void(const Range&, ByteView)>& write,
                      const std::function<uint8_t*(const Range&)>& place = nullptr);

// Throws kCorrupt unless the CRCs give `digest`. If `sha256` is set, it also reads `weights` and
// checks that.
void verify_digest(const Weights& weights, std::span<const uint64_t> crcs, const Hash& digest,
                   const std::optional<Hash>& sha256, const RunOptions& run);

}  // namespace pulse
