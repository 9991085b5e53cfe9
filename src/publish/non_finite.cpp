#include "publish/non_finite.h"

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/non_finite.h"

namespace pulse {

std::optional<NonFinite> non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence) {
  const codec::NonFiniteChange& change = evidence.change;
  if (evidence.full) return non_finite_after(last, evidence, change.turned);
  if (!last->non_finite) return std::nullopt;
  const NonFinite& before = *last->non_finite;
  const bool is_exact = evidence.same_tensors && !change.old_unseen && change.healed <= before.held;
  if (before.held != 0 && !is_exact) return std::nullopt;
  const uint64_t held = before.held + change.turned - std::min(change.healed, before.held);
  return NonFinite{change.turned, held, std::min(before.initial, held)};
}

NonFinite non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence, uint64_t held) {
  if (last != nullptr && last->non_finite) {
    const NonFinite& before = *last->non_finite;
    return {held - std::min(held, before.held), held, std::min(before.initial, held)};
  }
  // With no earlier count, all that this version was not seen to cause counts as there from the
  // start.
  const uint64_t turned = evidence.full ? 0 : std::min(held, evidence.change.turned);
  return {turned, held, held - turned};
}

uint64_t count_non_finite(const Mirror::Slots& slots, const RunOptions& run) {
  std::vector<const Mirror::Slot*> list;
  std::vector<Range> ranges;
  for (const auto& [name, slot] : slots) {
    ranges.push_back({list.size(), 0, slot.size()});
    list.push_back(&slot);
  }
  std::vector<Scratch> scratch(thread_count(run.threads));
  std::atomic<uint64_t> count = 0;
  for_each_piece(ranges, kPieceBytes, run, "", [&](unsigned worker, const Range& piece) {
    const Mirror::Slot& slot = *list[piece.tensor];
    count += codec::count_non_finite(slot.info.dtype,
                                     read_memory({slot.bytes().data(), slot.on_gpu()}, piece.begin,
                                                 scratch[worker].take(piece.size())));
  });
  return count;
}

void warn_of_non_finite(const VersionInfo& info, const Observer& observer) {
  const NonFinite counts = info.non_finite.value_or(NonFinite());
  if (counts.turned != 0) {
    observer.warn(
        fmt::format("in version {} (step {}), {} of the weights turned NaN or infinite; it has {} "
                    "such weights in all",
                    info.version, info.step, counts.turned, counts.held));
  } else if (info.version == 0 && counts.held != 0) {
    observer.note(
        fmt::format("{} of the first version's weights are NaN or infinite", counts.held));
  }
}

}  // namespace pulse
