#pragma once

#include "patch/base_tensors.h"
#include "patch/index.h"

namespace pulse {

// Bytes from a part: either a buffer of its own, or a view of memory that outlives it.
class PartBytes {
 public:
  PartBytes() = default;
  explicit PartBytes(Bytes read) : read_(std::move(read)) {}
  explicit PartBytes(ByteView lasting) : lasting_(lasting) {}

  [[nodiscard]] ByteView view() const { return read_.empty() ? lasting_ : read_; }

 private:
  Bytes read_;
  ByteView lasting_;
};

// Reads bytes of one part of a patch, which have already passed their hash check. Threads share
// one.
using PartReader = std::function<PartBytes(size_t part, uint64_t offset, uint64_t size)>;

// The tensor of `before` that has the same name, dtype and shape, if any.
std::optional<size_t> find_same(const Layout& before, const TensorInfo& info);

// One patch of a chain, checked against the layout that it starts from.
struct Link {
  struct Group {
    const GroupEntry* entry;
    size_t part;
    uint64_t offset;
  };
  struct PlacedSpan {
    Span span;
    size_t group;
  };

  std::shared_ptr<const PatchIndex> index;
  PartReader read_part;
  // Gives the tensors after this patch. Its files may be those of an earlier link.
  LayoutPtr new_layout;
  // Each tensor's number before this patch. Empty if no number changes, or there is no base.
  std::vector<std::optional<size_t>> origins;
  std::vector<Group> groups;
  std::vector<PlacedSpan> spans;  // Sorted; they cover the weights exactly.
  // For a patch on a base model: where each tensor with no origin gets its old bytes, if anywhere.
  std::vector<const BaseTensors::Entry*> in_base_model;

  [[nodiscard]] std::optional<size_t> origin(size_t tensor) const;
  [[nodiscard]] const BaseTensors::Entry* base_tensor(size_t tensor) const {
    return in_base_model.empty() ? nullptr : in_base_model[tensor];
  }
  [[nodiscard]] size_t group_at(uint64_t position) const;
};

// Patches that follow one another.
class Chain {
 public:
  enum class Files { kFollow, kIgnore };

  // `start` is null if the first patch needs no base. `base_model` is for a first patch that builds
  // on one. Only its held tensors count as ancestors, and `start` is then their layout. To everyone
  // but Replay, the others look like tensors that the patch adds.
  explicit Chain(LayoutPtr start, BaseTensorsPtr base_model = nullptr)
      : start_(start), layout_(std::move(start)), base_model_(std::move(base_model)) {}

  // Throws kWrongBase if the patch does not follow the one before, and kCorrupt if it is malformed.
  // Files::kIgnore skips the headers and side files, and needs a patch that keeps the same tensors.
  void append(std::shared_ptr<const PatchIndex> index, PartReader read_part,
              Files files = Files::kFollow);

  // Null if the result does not depend on any weights before the chain.
  [[nodiscard]] const LayoutPtr& start() const { return start_; }
  [[nodiscard]] const LayoutPtr& layout() const { return layout_; }
  // The patches. One that needs no base drops all before it.
  [[nodiscard]] const std::vector<Link>& links() const { return links_; }
  // A tensor's ancestor: the tensor of `start` that the patches turn into it. Empty if one of the
  // patches adds the tensor.
  [[nodiscard]] std::optional<size_t> ancestor(size_t tensor) const;

 private:
  LayoutPtr start_;
  LayoutPtr layout_;
  BaseTensorsPtr base_model_;
  std::vector<Link> links_;
};

// The layout after a patch, checked against the digest that the patch gives for it.
LayoutPtr layout_after(const LayoutPtr& before, const PatchIndex& index);

}  // namespace pulse
