// The kernels' bodies for whole, aligned chunks of one lane width, so that counting their machine
// code gives what a thread runs. instructions.py compiles this, and nothing runs it.
#include "cuda/kernels/kernels.cu"

namespace pulse::cuda {

using Lane = LANE;

__device__ __forceinline__ ChunkItem whole_chunk(const Launch& launch) {
  ChunkItem chunk = at<const ChunkItem>(launch.items)[blockIdx.x];
  chunk.before -= chunk.before % sizeof(Vector);
  chunk.after -= chunk.after % sizeof(Vector);
  chunk.bytes = ~0U;
  return chunk;
}

#define COMMON_CASE(name) \
  extern "C" __global__ void __launch_bounds__(kSectionThreads, 4) name(Launch launch)

COMMON_CASE(common_scan_by_class) {
  __shared__ ClassIndex classes;
  __shared__ ChangeIndex changes;
  scan_places<Lane>(launch, whole_chunk(launch), classes, changes);
}

COMMON_CASE(common_scan_ascending) {
  __shared__ ChangeIndex changes;
  scan_lanes<Lane>(launch, whole_chunk(launch), changes);
}

COMMON_CASE(common_count_members) {
  __shared__ ClassIndex classes;
  index_classes<Lane>(whole_chunk(launch), classes);
  at<uint32_t>(launch.results)[threadIdx.x] = classes.members(threadIdx.x % kClassCount);
}

}  // namespace pulse::cuda
