// The real kernels, compiled for the host.
#include "kernels.h"

#include <array>

#include "simt.h"
// After the names that it needs.
#include "cuda/kernels/kernels.cu"

namespace stand_in {
namespace {

using namespace pulse::cuda;

template <void (*kKernel)(Launch)>
void run(void* launch) {
  kKernel(*static_cast<Launch*>(launch));
}

constexpr std::array<Kernel, 9> kKernels{{{"scan_chunks", run<scan_chunks>, kSectionThreads},
                                          {"count_members", run<count_members>, kSectionThreads},
                                          {"take_steps", run<take_steps>, kSectionThreads},
                                          {"copy_bytes", run<copy_bytes>, kWriteThreads},
                                          {"scatter_changes", run<scatter_changes>, kWriteThreads},
                                          {"take_crc", run<take_crc>, kCrcThreads},
                                          {"loco_tiles", run<loco_tiles>, kLocoThreads},
                                          {"loco_write", run<loco_write>, kLocoThreads},
                                          {"loco_read", run<loco_read>, kLocoThreads}}};

}  // namespace

const Kernel* find_kernel(std::string_view name) {
  for (const Kernel& kernel : kKernels) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

}  // namespace stand_in
