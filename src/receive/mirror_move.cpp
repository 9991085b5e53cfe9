#include "receive/mirror_move.h"

#include "patch/memory_weights.h"

namespace pulse {
namespace {

// Gives the mirror a slot for each tensor, and no others.
std::vector<uint8_t*> make_room(Mirror& mirror, const Layout& layout) {
  mirror.unsettle();
  mirror.drop_unless([&](const Mirror::Slot& slot) {
    const std::optional<size_t> tensor = find_same(layout, slot.info);
    return tensor && slot.begin == 0 && slot.end == layout.bytes(*tensor);
  });
  uint64_t present = 0;
  for (const auto& entry : mirror.slots()) present += entry.second.end;
  mirror.reserve(layout.total_bytes() - present, layout.tensors().size());
  std::vector<uint8_t*> places;
  for (const Range& range : whole_tensors(layout)) {
    places.push_back(mirror.place(layout.tensors()[range.tensor], 0, range.end).bytes().data());
  }
  return places;
}

void write_changes(Mirror& mirror, const Replay& replay, const StagedChanges& changes,
                   unsigned threads) {
  const Layout& layout = *replay.layout();
  const std::vector<uint8_t*> places = make_room(mirror, layout);
  std::vector<Destination> whole;
  for (const Range& range : whole_tensors(layout)) {
    if (changes.kind(range.tensor) != StagedChanges::Kind::kWhole) continue;
    whole.push_back({range.tensor, {places[range.tensor], range.size()}});
  }
  if (!changes.scatter(places, threads))
    fail(Code::kCorrupt, "the mirror changed while it was in use");
  copy_tensors(replay, whole, threads);
}

}  // namespace

std::vector<uint64_t> overwrite_mirror(Mirror& mirror, const Replay& replay,
                                       const RunOptions& run) {
  const std::vector<uint8_t*> places = make_room(mirror, *replay.layout());
  return replay_all(replay, run, nullptr,
                    [&](const Range& window) { return places[window.tensor] + window.begin; })
      .crcs;
}

void settle_mirror(Mirror& mirror, const LayoutPtr& layout, std::span<const uint64_t> crcs,
                   const Position& position) {
  for (const Range& range : whole_tensors(*layout)) {
    mirror.place(layout->tensors()[range.tensor], 0, range.end).crc = crcs[range.tensor];
  }
  mirror.settle({position.state, layout, position.to_notes()});
}

std::unique_ptr<StagedChanges> move_mirror(Mirror& mirror, const Weights* own, Journey& journey,
                                           uint64_t budget) {
  std::unique_ptr<StagedChanges> changes;
  journey.travel([&](Download& download) {
    const Replay& replay = download.replay();
    const bool holds_own = own != nullptr && journey.holding() && journey.holding()->weights == own;
    changes.reset();
    std::vector<uint64_t> crcs;
    const bool from_own = holds_own && replay.base() == own;
    if (from_own && !StagedChanges::would_overflow(replay.chain(), budget)) {
      changes = std::make_unique<StagedChanges>(replay, budget, journey.run());
      crcs = changes->proof().crcs;
      journey.check_arrival(replay, crcs, journey.run());
      journey.drop_holding();
      write_changes(mirror, replay, *changes, journey.run().threads);
    } else {
      RunOptions run = journey.run();
      if (holds_own) {
        // The mirror is still a way to the target, until the download is known to be whole.
        download.wait();
        run.cancel.check();
        journey.drop_holding();
      }
      // To stop between two versions would lose both, and cost the next start an anchor.
      if (from_own) run.cancel = {};
      try {
        crcs = overwrite_mirror(mirror, replay, run);
      } catch (const LinkError& error) {
        // The old weights may be the cause, and are gone, so no link can be blamed.
        if (from_own) throw Error(error.code(), error.what());
        throw;
      }
      journey.check_arrival(*mirror.weights(replay.layout()), crcs, run);
    }
    settle_mirror(mirror, replay.layout(), crcs, Position::of(journey.target()));
  });
  return changes;
}

}  // namespace pulse
