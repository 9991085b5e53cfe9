#include <hwy/targets.h>

#include <atomic>
#include <cctype>
#include <cstdlib>

#include "base/fail.h"
#include "codec/kernels.h"

namespace pulse::codec {
namespace {

std::atomic<const SimdTarget*> chosen_target{nullptr};

std::string upper_case(std::string_view text) {
  std::string upper(text);
  for (char& letter : upper) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  return upper;
}

const SimdTarget& best_up_to(std::string_view name) {
  std::string known;
  for (int shift = 0; shift < 63; ++shift) {
    const int64_t bit = int64_t{1} << shift;
    const std::string candidate = upper_case(hwy::TargetName(bit));
    if (candidate == "UNKNOWN") continue;
    if (candidate == upper_case(name)) {
      for (const SimdTarget& target : simd_targets()) {
        if (target.bit >= bit) return target;
      }
      return simd_targets().back();
    }
    known += (known.empty() ? "" : ", ") + candidate;
  }
  fail(Code::kInvalidArgument, "PULSE_SIMD is {}; unset it, or use one of {}", quote(name), known);
}

const SimdTarget& current_target() {
  const SimdTarget* target = chosen_target.load();
  if (target == nullptr) {
    const char* cap = std::getenv("PULSE_SIMD");  // NOLINT(concurrency-mt-unsafe)
    target = cap == nullptr || *cap == '\0' ? &simd_targets().front() : &best_up_to(cap);
    chosen_target.store(target);
  }
  return *target;
}

}  // namespace

void cap_simd_target(std::string_view name) { chosen_target.store(&best_up_to(name)); }
std::string_view simd_target() { return current_target().name; }
const Kernels& kernels() { return current_target().kernels; }

}  // namespace pulse::codec
