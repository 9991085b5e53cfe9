#pragma once

#include "patch/index.h"

namespace pulse {

// Bytes that were read, or a view of those that outlive the reader.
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

// Bytes of a patch's part, already checked against their hash. Threads share one.
using PartReader = std::function<PartBytes(size_t part, uint64_t offset, uint64_t size)>;

// The tensor of `before` that has the same name, dtype and shape, if any.
std::optional<size_t> find_same(const Layout& before, const TensorInfo& info);

// One patch, checked against the layout that it starts from.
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
  LayoutPtr geometry;  // The new tensors. Its files may be an earlier link's.
  // The old number of each tensor. Empty if all keep theirs, or there is no base.
  std::vector<std::optional<size_t>> origins;
  std::vector<Group> groups;
  std::vector<PlacedSpan> spans;  // Sorted; they cover the weights exactly.

  [[nodiscard]] std::optional<size_t> origin(size_t tensor) const;
  [[nodiscard]] size_t group_at(uint64_t position) const;
};

// Patches that follow one another.
class Chain {
 public:
  enum class Files { kFollow, kIgnore };

  // `start` is null if the first patch needs no base.
  explicit Chain(LayoutPtr start) : start_(start), layout_(std::move(start)) {}

  // Throws kWrongBase if the patch does not follow on, and kCorrupt if it is malformed. Files can
  // be ignored only where the tensors stay the same.
  void append(std::shared_ptr<const PatchIndex> index, PartReader read_part,
              Files files = Files::kFollow);

  // Null if the result does not depend on any weights before the chain.
  [[nodiscard]] const LayoutPtr& start() const { return start_; }
  [[nodiscard]] const LayoutPtr& layout() const { return layout_; }
  // From the last that needs no base.
  [[nodiscard]] const std::vector<Link>& links() const { return links_; }
  // The tensor of the start that a final tensor descends from.
  [[nodiscard]] std::optional<size_t> ancestor(size_t tensor) const;

 private:
  LayoutPtr start_;
  LayoutPtr layout_;
  std::vector<Link> links_;
};

// The layout after a patch, checked against the digest that the patch gives for it.
LayoutPtr layout_after(const LayoutPtr& before, const PatchIndex& index);

}  // namespace pulse
