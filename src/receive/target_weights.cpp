#include <set>

#include "base/fail.h"
#include "receive/update.h"

namespace pulse {

std::vector<size_t> match_target(const Layout& layout,
                                 const std::vector<const TensorInfo*>& infos) {
  std::vector<size_t> tensors;
  std::vector<bool> covered(layout.tensors().size());
  std::set<std::string_view> names;
  for (const TensorInfo* info : infos) {
    if (!names.insert(info->name).second) {
      fail(Code::kInvalidArgument, "the target has tensor {} twice", quote(info->name));
    }
    const auto alias = layout.aliases().find(info->name);
    const auto tensor = layout.find(alias == layout.aliases().end() ? info->name : alias->second);
    if (!tensor) {
      fail(Code::kInvalidArgument, "the target has tensor {}, which the version lacks",
           quote(info->name));
    }
    const TensorInfo& stored = layout.tensors()[*tensor];
    if (stored.dtype != info->dtype || stored.shape != info->shape) {
      fail(Code::kInvalidArgument, "tensor {} is {} in the target, but {} in the version",
           quote(info->name), describe_type(*info), describe_type(stored));
    }
    covered[*tensor] = true;
    tensors.push_back(*tensor);
  }
  for (size_t tensor = 0; tensor < covered.size(); ++tensor) {
    if (covered[tensor]) continue;
    fail(Code::kInvalidArgument, "the target lacks tensor {}, which the version has",
         quote(layout.tensors()[tensor].name));
  }
  return tensors;
}

TargetWeights::TargetWeights(LayoutPtr layout, const std::vector<TargetTensor>& target)
    : layout_(std::move(layout)), tensors_(layout_->tensors().size()) {
  // What else the target holds is for whoever writes it to judge.
  std::vector<const TargetTensor*> known;
  std::vector<const TensorInfo*> infos;
  for (const TargetTensor& given : target) {
    if (!given.read) check_tensor_size(given.info, given.data.size());
    if (!layout_->find(given.info.name) && !layout_->aliases().contains(given.info.name)) continue;
    known.push_back(&given);
    infos.push_back(&given.info);
  }
  const std::vector<size_t> tensors = match_target(*layout_, infos);
  for (size_t i = 0; i < known.size(); ++i) {
    TargetTensor& chosen = tensors_[tensors[i]];
    if (chosen.info.name != layout_->tensors()[tensors[i]].name || chosen.info.name.empty())
      chosen = *known[i];
  }
}

ByteView TargetWeights::read(size_t tensor, uint64_t offset, MutableByteView scratch) const {
  const TargetTensor& source = tensors_[tensor];
  if (!source.read) return source.data.subspan(offset, scratch.size());
  source.read(offset, scratch);
  return scratch;
}

}  // namespace pulse
