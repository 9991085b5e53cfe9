#include <unistd.h>

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "receive/mirror_move.h"
#include "receive/update.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

using Base = SubscriberOptions::Base;
using Change = Update::Change;
using Source = Update::Impl::Source;

std::vector<Change> changes_of(const StagedChanges& staged, size_t tensors) {
  std::vector<Change> changes;
  for (size_t tensor = 0; tensor < tensors; ++tensor) {
    const StagedChanges::Kind kind = staged.kind(tensor);
    changes.push_back(kind == StagedChanges::Kind::kUnchanged ? Change::kNone
                      : kind == StagedChanges::Kind::kSparse  ? Change::kSparse
                                                              : Change::kWhole);
  }
  return changes;
}

// Decodes everything once, so that writing cannot fail on a bad patch.
std::vector<Change> survey_blind(const Replay& replay, const RunOptions& run) {
  const Layout& layout = *replay.layout();
  std::vector<Replay::Cursor> cursors = replay.cursors(run);
  std::vector<std::atomic<bool>> changed(layout.tensors().size());
  for_each_window(whole_tensors(layout), kCellBytes, run, "apply",
                  [&](unsigned worker, const Range& cell) {
                    if (!cursors[worker].blind_delta(cell).lanes.empty())
                      changed[cell.tensor] = true;
                  });
  std::vector<Change> changes;
  for (size_t tensor = 0; tensor < changed.size(); ++tensor) {
    changes.push_back(!replay.chain().ancestor(tensor) ? Change::kWhole
                      : changed[tensor]                ? Change::kSparse
                                                       : Change::kNone);
  }
  return changes;
}

}  // namespace

struct Subscriber::Impl {
  Impl(const Stream& stream, SubscriberOptions given)
      : options(std::move(given)), watcher(stream, options.reader) {}

  SubscriberOptions options;
  Watcher watcher;
  std::shared_ptr<Engine> engine = std::make_shared<Engine>();
  std::optional<Mirror> mirror;
  std::optional<Position> reached;  // The last version staged. It never moves back unasked.
  std::shared_ptr<Update::Impl> last;
  LayoutPtr engine_layout;
  pid_t process = ::getpid();

  void lapse() {
    if (!last) return;
    if (last->committed) engine_layout = last->layout;
    last->source.reset();
    last.reset();
  }

  void open_mirror(const Cancel& cancel) {
    if (mirror && !mirror->needs_check()) return;
    const RunOptions run{options.reader.threads, cancel, options.reader.observer};
    const bool lasting = !options.mirror.empty();
    if (!mirror) {
      mirror.emplace(lasting ? Mirror::Backing::kLastingFiles : Mirror::Backing::kMemory,
                     options.mirror, run);
    }
    mirror->check(run);
    if (mirror->label()) reached = Position::from_notes(mirror->label()->notes);
  }

  std::unique_ptr<Checkpoint> use_seed(Journey& journey) const {
    if (options.reader.seed.empty() || journey.holding()) return nullptr;
    std::unique_ptr<Checkpoint> seed = Checkpoint::open(options.reader.seed, {});
    journey.use_seed(*seed, options.reader.seed);
    return seed;
  }

  LayoutPtr stage_in_mirror(Journey& journey, Source& source) {
    const std::optional<Mirror::Label>& label = mirror->label();
    std::unique_ptr<Weights> own;
    if (reached && label && label->layout && label->state == reached->state)
      own = mirror->weights(label->layout);
    if (own) journey.hold({*reached, label->layout, own.get()});
    const std::unique_ptr<Checkpoint> seed = use_seed(journey);
    source.staged = move_mirror(*mirror, own.get(), journey, options.stage_bytes);
    if (engine->holds != reached) source.staged.reset();
    source.mirror = mirror->weights(label->layout);
    for (const TensorInfo& info : label->layout->tensors()) {
      source.crcs.push_back(mirror->slots().find(info.name)->second.crc);
    }
    return label->layout;
  }

  void hold_target(Journey& journey, Source& source,
                   const std::vector<TargetTensor>& target) const {
    if (engine->holds && engine->holds == reached) {
      try {
        source.target = std::make_unique<TargetWeights>(engine_layout, target);
        return journey.hold({*reached, engine_layout, source.target.get()});
      } catch (const Error& error) {
        // The caller may have rebuilt the model for a version with other tensors.
        if (error.code() != Code::kInvalidArgument) throw;
      }
    }
    source.target = std::make_unique<TargetWeights>(journey.layout_of(journey.target()), target);
    journey.try_seed(*source.target);
  }

  LayoutPtr stage_without_mirror(Journey& journey, Source& source,
                                 const std::vector<TargetTensor>& target) const {
    if (options.base == Base::kTarget) {
      hold_target(journey, source, target);
    } else if (engine->holds && engine->holds == reached) {
      journey.hold({*reached, engine_layout});
    }
    source.download = journey.travel([&](Download& download) {
      const Replay& replay = download.replay();
      source.staged.reset();
      if (replay.chain().start() && options.base == Base::kNone) {
        download.wait();
        source.changes = survey_blind(replay, journey.run());
        return;
      }
      source.changes.clear();
      if (replay.chain().start()) {
        source.staged = std::make_unique<StagedChanges>(replay, options.stage_bytes, journey.run());
      }
      std::vector<uint64_t> crcs = source.staged ? source.staged->proof().crcs
                                                 : replay_all(replay, journey.run(), nullptr).crcs;
      journey.check_arrival(replay, crcs, journey.run());
      source.crcs = std::move(crcs);
    });
    if (!source.staged) source.target.reset();
    return source.download->replay().layout();
  }

  void stage(History& history, const ManifestPtr& manifest,
             const std::vector<TargetTensor>& target) {
    const Position position = Position::of(*manifest);
    // An update that was dropped untouched is still good.
    if (last && last->position == position && !last->committed && mirror && engine->holds &&
        last->source->from == engine->holds->manifest) {
      return;
    }
    if (options.base == Base::kNone && manifest->codec == Codec::kContext) {
      fail(
          Code::kInvalidArgument,
          "version {} uses the context codec, which needs the old weights; publish with the values "
          "codec, or give this subscriber a mirror or a target",
          manifest->version);
    }
    lapse();
    const ReaderOptions& reader = options.reader;
    const DownloadOptions download{
        spool_folder(options.spool, options.mirror),
        options.mirror.empty() ? fs::path() : options.mirror / "mirror-download", false,
        reader.observer};
    Journey journey(history, manifest, download,
                    {reader.threads, history.cancel(), reader.observer});
    Source source{options.base};
    source.engine = engine;
    source.threads = reader.threads;
    if (engine->holds) source.from = engine->holds->manifest;
    const LayoutPtr layout =
        mirror ? stage_in_mirror(journey, source) : stage_without_mirror(journey, source, target);
    const size_t tensors = layout->tensors().size();
    if (source.staged) source.changes = changes_of(*source.staged, tensors);
    source.changes.resize(tensors, Change::kWhole);
    if (!mirror && journey.found_holding_damaged()) engine->holds.reset();

    reached = position;
    last = std::make_shared<Update::Impl>(Update::Impl{journey.arrival(), position, layout,
                                                       std::move(source),
                                                       std::vector<bool>(tensors), false, process});
    watcher.arrived(last->arrival.info);
  }
};

Subscriber::Subscriber(const Stream& stream, SubscriberOptions options) {
  if (options.base != Base::kMirror && (!options.mirror.empty() || !options.reader.seed.empty())) {
    fail(Code::kInvalidArgument,
         "a mirror folder and a seed are only for a subscriber with a mirror");
  }
  if (!(options.poll.count() > 0))
    fail(Code::kInvalidArgument, "the time between polls must be above 0");
  for (fs::path* path : {&options.mirror, &options.spool, &options.reader.seed}) {
    if (!path->empty()) *path = fs::absolute(*path);
  }
  impl_ = std::make_shared<Impl>(stream, std::move(options));
}

Subscriber::~Subscriber() {
  if (::getpid() == impl_->process) {
    impl_->lapse();
  } else {
    // Its threads are the parent's, and could never be joined here.
    static_cast<void>(new std::shared_ptr<Impl>(std::move(impl_)));
  }
}

std::optional<Update> Subscriber::stage(const Selector& selector, std::optional<Seconds> timeout,
                                        std::vector<TargetTensor> target, const Cancel& cancel) {
  Impl& self = *impl_;
  if (::getpid() != self.process) {
    fail(Code::kInvalidArgument, "a subscriber cannot be used in a forked child; make a new one");
  }
  if (self.options.base != Base::kTarget && !target.empty()) {
    fail(Code::kInvalidArgument, "this subscriber does not use the target as its base");
  }
  if (self.options.base == Base::kMirror) self.open_mirror(cancel);
  const bool any_newer = !selector.version && !selector.step && !selector.pin;
  const auto began = std::chrono::steady_clock::now();
  while (true) {
    bool staged = false;
    try {
      self.watcher.pursue(
          selector, self.reached, cancel, [&](History& history, const ManifestPtr& manifest) {
            if (any_newer && self.engine->holds && self.engine->holds->manifest == manifest->hash)
              return;
            self.stage(history, manifest, target);
            staged = true;
          });
    } catch (const Watcher::Absent&) {
      // It may yet come.
    }
    if (staged) return Update(self.last);
    const Seconds left =
        timeout.value_or(Seconds::max()) - Seconds(std::chrono::steady_clock::now() - began);
    if (!(left.count() > 0)) return std::nullopt;
    cancel.sleep(std::min(left, self.options.poll));
  }
}

std::optional<uint64_t> Subscriber::version() const {
  const std::optional<Position>& holds = impl_->engine->holds;
  return holds ? std::optional(holds->version) : std::nullopt;
}

void Subscriber::invalidate() {
  impl_->lapse();
  *impl_->engine = {};
}

}  // namespace pulse
