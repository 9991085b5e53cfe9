#include "patch/chain.h"

#include <algorithm>

#include "base/fail.h"
#include "checkpoint/scan.h"

namespace pulse {
namespace {

void place_groups(Link& link) {
  const std::vector<Part>& parts = link.index->parts;
  for (size_t part = 0; part < parts.size(); ++part) {
    uint64_t offset = kMagicBytes;
    for (const GroupEntry& entry : parts[part].groups) {
      for (const Span& span : entry.spans) link.spans.push_back({span, link.groups.size()});
      link.groups.push_back({&entry, part, offset});
      offset += entry.bytes;
    }
  }
  std::sort(link.spans.begin(), link.spans.end(),
            [](const auto& left, const auto& right) { return left.span.begin < right.span.begin; });
  uint64_t covered = 0;
  for (const Link::PlacedSpan& placed : link.spans) {
    if (placed.span.begin != covered) {
      fail(Code::kCorrupt, "the patch has a gap or an overlap at byte {} of the weights", covered);
    }
    covered = placed.span.end;
  }
  if (covered != link.new_layout->total_bytes()) {
    fail(Code::kCorrupt, "the patch covers {} bytes of weights, of {}", covered,
         link.new_layout->total_bytes());
  }
}

// Refuses a patch that is too small for the tensors that it adds, so that a few bytes cannot make a
// reader allocate terabytes.
void check_new_tensors_fit(const Link& link) {
  uint64_t new_bytes = 0;
  for (size_t tensor = 0; tensor < link.new_layout->tensors().size(); ++tensor) {
    if (!link.origin(tensor) && link.base_tensor(tensor) == nullptr)
      new_bytes += link.new_layout->bytes(tensor);
  }
  if (new_bytes / kCellBytes > link.index->part_bytes()) {
    fail(Code::kCorrupt, "the patch claims {} bytes of new tensors, which it is too small to hold",
         new_bytes);
  }
}

void place_on_base_model(Link& link, const BaseTensors& model) {
  for (const TensorInfo& info : link.new_layout->tensors()) {
    const BaseTensors::Entry* entry = model.find(info);
    const bool is_held = entry != nullptr && entry->is_held;
    link.origins.push_back(is_held ? std::optional(entry->tensor) : std::nullopt);
    link.in_base_model.push_back(is_held ? nullptr : entry);
  }
}

std::string list_files(const Layout& layout) {
  constexpr size_t kMostShown = 20;
  std::vector<std::string> paths;
  for (const FileEntry& file : layout.files()) paths.push_back(file.path);
  return some_of(paths, kMostShown);
}

}  // namespace

std::optional<size_t> find_same(const Layout& before, const TensorInfo& info) {
  const std::optional<size_t> found = before.find(info.name);
  return found && before.tensors()[*found] == info ? found : std::nullopt;
}

std::optional<size_t> Link::origin(size_t tensor) const {
  if (!index->base && !index->on_base_model) return std::nullopt;
  return origins.empty() ? tensor : origins[tensor];
}

size_t Link::group_at(uint64_t position) const {
  return std::partition_point(spans.begin(), spans.end(),
                              [&](const PlacedSpan& placed) { return placed.span.end <= position; })
      ->group;
}

LayoutPtr layout_after(const LayoutPtr& before, const PatchIndex& index) {
  if (index.weights_only && before) return before;
  if (index.base && (!before || before->files_digest() != index.base->files)) {
    fail(Code::kWrongBase,
         "the patch was made for a checkpoint with other headers or side files, such as "
         "config.json or the tokenizer; this one has: {}",
         before ? list_files(*before) : "none");
  }
  LayoutPtr after = apply_file_edits(index.base ? before : nullptr, index.edits);
  if (after->files_digest() != index.target.files) {
    fail(Code::kCorrupt, "the patch's headers and side files do not have the digest that it names");
  }
  return after;
}

void Chain::append(std::shared_ptr<const PatchIndex> index, PartReader read_part, Files files) {
  if (index->base && !links_.empty() &&
      index->base->weights != links_.back().index->target.weights) {
    fail(Code::kWrongBase, "the patch does not follow the one before it; check their order");
  }
  if (index->on_base_model && (!base_model_ || !links_.empty())) {
    fail(Code::kUnsupported,
         "the patch builds on a stream's base model, so only a pull can apply it");
  }
  const LayoutPtr after = files == Files::kIgnore ? layout_ : layout_after(layout_, *index);
  if (after->tensors().size() != index->counts.tensors ||
      after->total_bytes() != index->counts.dense_bytes) {
    fail(after == layout_ ? Code::kWrongBase : Code::kCorrupt,
         "the patch is for {} tensors of {} bytes in all, not {} of {}", index->counts.tensors,
         index->counts.dense_bytes, after->tensors().size(), after->total_bytes());
  }

  Link link{std::move(index), std::move(read_part), after};
  if (link.index->same_tensors) {
    if (after != layout_ && after->tensors() != layout_->tensors()) {
      fail(Code::kCorrupt, "the patch changes the tensors, and says that it does not");
    }
    link.new_layout = links_.empty() ? layout_ : links_.back().new_layout;
  } else {
    if (link.index->base) {
      for (const TensorInfo& info : after->tensors()) {
        link.origins.push_back(find_same(*layout_, info));
      }
    }
    if (link.index->on_base_model) place_on_base_model(link, *base_model_);
    check_new_tensors_fit(link);
  }
  place_groups(link);

  if (!link.index->base && !link.index->on_base_model) {
    start_ = nullptr;
    links_.clear();
  }
  links_.push_back(std::move(link));
  layout_ = after;
}

std::optional<size_t> Chain::ancestor(size_t tensor) const {
  std::optional<size_t> found = tensor;
  for (auto link = links_.rbegin(); found && link != links_.rend(); ++link) {
    found = link->origin(*found);
  }
  return found;
}

}  // namespace pulse
