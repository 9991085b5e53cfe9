#include "publish/non_finite.h"

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/non_finite.h"

namespace pulse {
namespace {

template <typename Element>
uint64_t count_magnitude(ByteView bytes, Element magnitude) {
  constexpr Element kNoSign = std::numeric_limits<Element>::max() / 2;
  uint64_t count = 0;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Element))
    count += (load<Element>(&bytes[at]) & kNoSign) == magnitude ? 1 : 0;
  return count;
}

uint64_t count_infinite(Dtype dtype, ByteView bytes) {
  if (dtype == Dtype::kF8E5M2) return count_magnitude<uint8_t>(bytes, 0x7C);
  if (dtype == Dtype::kF16) return count_magnitude<uint16_t>(bytes, 0x7C00);
  if (dtype == Dtype::kBF16) return count_magnitude<uint16_t>(bytes, 0x7F80);
  if (dtype == Dtype::kF32 || dtype == Dtype::kC64)
    return count_magnitude<uint32_t>(bytes, 0x7F800000);
  return dtype == Dtype::kF64 ? count_magnitude<uint64_t>(bytes, uint64_t{0x7FF} << 52) : 0;
}

}  // namespace

std::optional<NonFinite> non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence) {
  const codec::NonFiniteChange& change = evidence.change;
  const bool has_last_count = last != nullptr && last->non_finite;
  if (evidence.full && (has_last_count || change.turned == 0))
    return non_finite_after(last, evidence, NonFiniteTally{change.turned});
  if (!has_last_count) return std::nullopt;
  const NonFinite& before = *last->non_finite;
  const bool is_exact = evidence.same_tensors && !change.old_unseen && change.healed <= before.held;
  if (before.held != 0 && !is_exact) return std::nullopt;
  const uint64_t held = before.held + change.turned - std::min(change.healed, before.held);
  return NonFinite{change.turned, held, std::min(before.initial, held)};
}

NonFinite non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence,
                           const NonFiniteTally& tally) {
  const uint64_t held = tally.held;
  if (last != nullptr && last->non_finite) {
    const NonFinite& before = *last->non_finite;
    return {held - std::min(held, before.held), held, std::min(before.initial, held)};
  }
  // With no earlier count, the infinities that this version was not seen to cause count as masks.
  const uint64_t seen = evidence.full ? 0 : std::min(held, evidence.change.turned);
  const uint64_t initial = std::min(held - seen, tally.infinite);
  return {last == nullptr ? held - initial : seen, held, initial};
}

NonFinite first_on_base(const NonFinite& counted, uint64_t turned_since_base) {
  const uint64_t turned = std::clamp(turned_since_base, counted.turned, counted.held);
  return {turned, counted.held, counted.held - turned};
}

NonFiniteTally count_non_finite(const Mirror::Slots& slots, const RunOptions& run) {
  std::vector<const Mirror::Slot*> list;
  std::vector<Range> ranges;
  for (const auto& [name, slot] : slots) {
    ranges.push_back({list.size(), 0, slot.size()});
    list.push_back(&slot);
  }
  std::vector<Scratch> scratch(thread_count(run.threads));
  std::atomic<uint64_t> held = 0;
  std::atomic<uint64_t> infinite = 0;
  for_each_piece(ranges, kPieceBytes, run, "", [&](unsigned worker, const Range& piece) {
    const Mirror::Slot& slot = *list[piece.tensor];
    const ByteView bytes = read_memory({slot.bytes().data(), slot.on_gpu()}, piece.begin,
                                       scratch[worker].take(piece.size()));
    const uint64_t found = codec::count_non_finite(slot.info.dtype, bytes);
    held += found;
    if (found != 0) infinite += count_infinite(slot.info.dtype, bytes);
  });
  return {held, infinite};
}

void warn_of_non_finite(const VersionInfo& info, const Observer& observer) {
  const NonFinite counts = info.non_finite.value_or(NonFinite());
  if (counts.turned != 0) {
    observer.warn(
        fmt::format("in version {} (step {}), {} of the weights turned NaN or infinite; it has {} "
                    "such weights in all",
                    info.version, info.step, counts.turned, counts.held));
  } else if (info.version == 0 && counts.held != 0) {
    observer.note(fmt::format(
        "{} of the first version's weights are infinite, and are taken for masks", counts.held));
  }
}

}  // namespace pulse
