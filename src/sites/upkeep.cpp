#include "sites/upkeep.h"

#include "base/parallel.h"

namespace pulse::sites {

void Upkeep::start(const Signed<Result>& result, const LocoReplica& replica,
                   const std::string& checksum, const Charter& charter) {
  if (result.round != 0 && collecting_.done()) {
    collecting_ = submit("delete old messages",
                         [this, round = result.round] { store_.collect_messages(round, stop_); });
  }
  // On a slow link, copies of the state would otherwise pile up in memory.
  if (!result.anchor || !anchoring_.done()) return;
  const auto parts = std::make_shared<Parts>(replica.segments().size());
  parallel_for(parts->size(), thread_count(0),
               [&](unsigned, size_t segment) { (*parts)[segment] = replica.pack(segment); });
  anchoring_ = submit("write an anchor", [=, this] {
    const Anchor anchor{std::string(text_of(result.record)), checksum, Payload::of(*parts),
                        charter};
    store_.put(RunStore::Shelf::kStates, result.round, anchor.state, std::exchange(*parts, {}),
               stop_);
    store_.put(sign(anchor, options_.key), result.round, stop_);
    store_.collect_history(result.run, stop_);
  });
}

void Upkeep::wait(const Cancel& cancel) const {
  collecting_.wait(cancel);
  anchoring_.wait(cancel);
}

Task Upkeep::submit(std::string what, std::function<void()> job) {
  return pool_.submit([this, what = std::move(what), job = std::move(job)] {
    try {
      job();
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) return;
      options_.observer.warn(fmt::format("LoCo could not {}: {}", what, error.what()));
    }
  });
}

}  // namespace pulse::sites
