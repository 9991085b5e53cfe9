#include "patch/base_tensors.h"

#include "base/fail.h"
#include "patch/replay.h"

namespace pulse {

ByteView BaseTensors::Entry::read(uint64_t offset, MutableByteView scratch) const {
  if (!source)
    fail(Code::kInvalidArgument, "tensor {} of the base is not at hand", quote(info.name));
  try {
    return source->read(tensor, offset, scratch);
  } catch (const LinkError& error) {
    // The source is a replay too, and the number of its link means nothing to the caller's.
    throw Error(error.code(), error.what());
  }
}

const BaseTensors::Entry* BaseTensors::find(const TensorInfo& info) const {
  const auto found = entries.find(info.name);
  return found != entries.end() && found->second.info == info ? &found->second : nullptr;
}

}  // namespace pulse
