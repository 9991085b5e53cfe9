#include "receive/subscriber.h"

#include "holder/mirror_holder.h"
#include "holder/model_holder.h"
#include "receive/seed.h"
#include "stream/crc_list.h"

namespace pulse {
namespace {

using Base = SubscriberOptions::Base;

class ReadOnlyAccess final : public TensorAccess {
 public:
  explicit ReadOnlyAccess(decltype(TargetTensor::read) read) : read_(std::move(read)) {}

  void read(uint64_t offset, MutableByteView out) override { read_(offset, out); }
  void write(uint64_t /*offset*/, ByteView /*bytes*/) override { refuse(); }
  void scatter(std::span<const int64_t> /*indices*/, ByteView /*values*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    fail(Code::kInvalidArgument, "this tensor can only be read");
  }

  decltype(TargetTensor::read) read_;
};

LiveModelPtr model_of(std::vector<TargetTensor> target) {
  std::vector<LiveTensor> tensors;
  for (TargetTensor& given : target) {
    TensorMemory memory;
    if (given.read) {
      memory.access = std::make_shared<ReadOnlyAccess>(std::move(given.read));
    } else {
      check_tensor_size(given.info, given.data.size());
      // It is written only if `apply_to` is given the same memory.
      memory.host = const_cast<uint8_t*>(given.data.data());
    }
    tensors.push_back({std::move(given.info), std::move(memory)});
  }
  return std::make_shared<const LiveModel>(std::move(tensors));
}

// A reader can do without the list, so only an outage or a cancellation is thrown.
std::optional<std::vector<uint64_t>> usable_crc_list(const History& history,
                                                     const Manifest& manifest, const Layout& layout,
                                                     const Observer& observer) {
  if (!manifest.has_crc_list) return std::nullopt;
  try {
    return fetch_crc_list(history.stream().access(), manifest, layout, history.cancel());
  } catch (const Error& error) {
    if (!is_damage(error) && error.code() != Code::kDenied && error.code() != Code::kIo) throw;
    observer.warn(fmt::format("going on without the list of CRCs of version {}: {}",
                              manifest.version, error.what()));
    return std::nullopt;
  }
}

}  // namespace

void Subscriber::Impl::end_last_update() {
  if (last_) std::exchange(last_, nullptr)->contents.reset();
}

void Subscriber::Impl::invalidate() {
  end_last_update();
  engine_->clear_version();
}

void Subscriber::Impl::keep_only(std::optional<std::set<std::string>> names) {
  kept_ = std::move(names);
  if (!mirror_) return;
  const LayoutPtr layout = mirror_->label() ? mirror_->label()->layout : nullptr;
  mirror_lacks_kept_ =
      !layout ||
      !mirror_->weights(layout, kept_ ? std::make_shared<Subset>(Subset{*kept_}) : nullptr);
}

void Subscriber::Impl::share_mirror() {
  if (std::exchange(sharing_, Mirror::Sharing::kShared) == Mirror::Sharing::kShared) return;
  // `preview` may have opened it already.
  invalidate();
  mirror_.reset();
}

void Subscriber::Impl::assume_held(std::optional<Holding> held) {
  if (options_.base != Base::kNone || (held && (!held->position || !held->layout))) {
    fail(Code::kInvalidArgument,
         "only a subscriber with no base can assume a version, and it needs its position and "
         "layout");
  }
  if (!held) return engine_->clear_version();
  reached_ = held->position;
  engine_->set_version(*held->position, std::move(held->layout));
}

void Subscriber::Impl::open_mirror(const Cancel& cancel) {
  if (mirror_ && !mirror_->needs_check()) return;
  const RunOptions run{options_.reader.threads, cancel, options_.reader.observer};
  const bool lasting = !options_.mirror.empty();
  if (!mirror_) {
    mirror_.emplace(lasting ? Mirror::Backing::kLastingFiles : Mirror::Backing::kMemory,
                    options_.mirror, run, sharing_);
  }
  mirror_->check(run);
  if (mirror_->label()) reached_ = Position::from_notes(mirror_->label()->notes);
}

// The position and layout of `reached_`. Empty if that layout is not at hand.
Holding Subscriber::Impl::last_staged() const {
  if (engine_->is_at(reached_)) return *engine_->holds();
  if (!mirror_ || !reached_) return {};
  const std::optional<Mirror::Label>& label = mirror_->label();
  return label && label->layout && label->state == reached_->state
             ? Holding{reached_, label->layout}
             : Holding{};
}

LayoutPtr Subscriber::Impl::layout_of(History& history, const Manifest& manifest) {
  const Holding known = last_staged();
  for (const LayoutPtr& layout : {known.layout, fetched_layout_}) {
    if (layout && layout->files_digest() == manifest.target.files) return layout;
  }
  fetched_layout_ = fetch_layout(history, manifest, known);
  return fetched_layout_;
}

SubsetPtr Subscriber::Impl::subset_for(History& history, const Manifest& manifest) {
  if (!mirror_ || !kept_) return nullptr;
  const Observer& observer = options_.reader.observer;
  const auto hold_all = [&](std::string_view cause) {
    if (!std::exchange(said_why_all_is_held_, true))
      observer.note(fmt::format("the mirror holds every tensor, since version {} {}",
                                manifest.version, cause));
    return SubsetPtr();
  };
  if (manifest.sha256) return hold_all("has a SHA-256 of them all");
  if (!manifest.has_crc_list) return hold_all("was published with no list of CRCs");
  LayoutPtr layout;
  try {
    layout = layout_of(history, manifest);
  } catch (const Error& error) {
    // A seed may still lead there. If not, `catch_up` reports the damage.
    if (!is_unusable(error)) throw;
    return nullptr;
  }
  const auto is_kept = [&](const TensorInfo& info) { return kept_->contains(info.name); };
  if (std::ranges::all_of(layout->tensors(), is_kept)) return nullptr;
  std::optional<std::vector<uint64_t>> crcs = usable_crc_list(history, manifest, *layout, observer);
  if (!crcs) return hold_all("has no usable list of CRCs");
  said_why_all_is_held_ = false;
  return std::make_shared<const Subset>(Subset{*kept_, *std::move(crcs)});
}

std::unique_ptr<Holder> Subscriber::Impl::make_holder(const LiveModelPtr& base,
                                                      const SubsetPtr& subset) {
  if (make_holder_) return make_holder_(*engine_);
  if (mirror_) {
    return std::make_unique<MirrorHolder>(
        *mirror_, MirrorHolder::Options{
                      .position = reached_, .budget = options_.stage_bytes, .subset = subset});
  }
  return std::make_unique<ModelHolder>(
      base, engine_->is_at(reached_) ? engine_->holds() : std::nullopt, options_.stage_bytes);
}

void Subscriber::Impl::stage_version(History& history, const ManifestPtr& manifest,
                                     const LiveModelPtr& base) {
  const Position position = Position::of(*manifest);
  // If this version is already staged and was never committed, the same update serves again.
  if (last_ && last_->position == position && !last_->committed && mirror_ && !mirror_lacks_kept_ &&
      engine_->is_at(last_->from)) {
    return;
  }
  if (options_.base == Base::kNone && manifest->codec == Codec::kContext) {
    fail(Code::kInvalidArgument,
         "version {} uses the context codec, which needs the old weights; publish with the values "
         "codec, or give this subscriber a mirror or a target",
         manifest->version);
  }
  end_last_update();
  const ReaderOptions& reader = options_.reader;
  const fs::path spool = spool_folder(options_.spool, options_.mirror);
  if (!fetched_) fetched_ = std::make_shared<FetchedObjects>(history.stream(), spool);
  const SubsetPtr subset = subset_for(history, *manifest);
  const DownloadOptions download{
      spool,    options_.mirror.empty() ? fs::path() : options_.mirror / "mirror-download",
      false,    reader.observer,
      fetched_, subset};
  const std::unique_ptr<Holder> holder = make_holder(base, subset);
  CaughtUp version =
      catch_up(*holder, history, manifest,
               {download, {reader.threads, history.cancel(), reader.observer}, reader.seed});
  // Writing the update must not depend on the store.
  if (version.staged->decoded.replay != nullptr) version.download->wait();
  Decoded& decoded = version.staged->decoded;
  std::optional<std::vector<uint64_t>> listed_crcs;
  if (wants_listed_crcs_ && options_.base == Base::kNone)
    listed_crcs = usable_crc_list(history, *manifest, decoded.layout(), reader.observer);
  fetched_.reset();
  version.staged->commit(*manifest);
  mirror_lacks_kept_ = false;
  if (decoded.replay == nullptr) {
    version.download.reset();
    version.base.reset();
  }
  // The listed changes are relative to the last version staged. If the engine never committed that
  // one, it needs whole tensors.
  if (mirror_ && !engine_->is_at(reached_)) decoded.changes.reset();
  if (!mirror_ && version.arrival.repaired) engine_->clear_version();

  reached_ = position;
  last_ = std::make_shared<Update::Impl>(
      Update::Impl{version.arrival,
                   position,
                   decoded.weights->layout(),
                   engine_->holds() ? engine_->holds()->position : std::nullopt,
                   engine_,
                   {reader.threads, {}, reader.observer},
                   std::move(listed_crcs)});
  last_->contents = {std::move(version)};
  watcher_.report_arrival(last_->arrival.info);
  monitor_.received(last_->arrival);
}

bool Subscriber::Impl::poll(const Stream& stream, const Selector& selector, const Cancel& cancel,
                            const Visit& visit) {
  if (options_.base == Base::kMirror) open_mirror(cancel);
  bool found = false;
  monitor_.follows(watcher_.pin_of(selector));
  try {
    watcher_.with_selected_version(
        stream, selector, reached_, cancel,
        [&](History& history, const ManifestPtr& manifest) { found = visit(history, manifest); });
  } catch (const Watcher::Absent&) {
    // The version may still be published, so the caller polls again.
  } catch (const Error& error) {
    monitor_.failed(error);
    throw;
  }
  monitor_.checked(watcher_.newest_seen());
  return found;
}

bool Subscriber::Impl::await_version(const Selector& selector, std::optional<Seconds> timeout,
                                     const Cancel& cancel, const Visit& visit) {
  if (is_forked()) {
    fail(Code::kInvalidArgument, "a subscriber cannot be used in a forked child; make a new one");
  }
  const auto passes = [&](Code code) {
    // Waiting helps against damage only if a later version would do, since that may have another
    // route.
    const bool may_be_mended = Watcher::is_open(selector) && watcher_.has_worked() &&
                               (code == Code::kCorrupt || code == Code::kNotFound);
    return may_be_mended || may_pass(code, watcher_.has_worked());
  };
  const Deadline deadline(timeout);
  while (true) {
    bool found = false;
    retrier_.repeat(deadline, cancel, passes,
                    [&](const Stream& stream) { found = poll(stream, selector, cancel, visit); });
    if (found || deadline.passed()) return found;
    cancel.sleep(std::min(deadline.left(), options_.poll));
  }
}

std::optional<Update> Subscriber::Impl::stage(const Selector& selector,
                                              std::optional<Seconds> timeout,
                                              const LiveModelPtr& base, const Cancel& cancel) {
  const auto visit = [&](History& history, const ManifestPtr& manifest) {
    if (Watcher::is_open(selector) && engine_->is_at(Position::of(*manifest)) &&
        !mirror_lacks_kept_)
      return false;
    stage_version(history, manifest, base);
    return true;
  };
  if (!await_version(selector, timeout, cancel, visit)) return std::nullopt;
  return Update(last_);
}

std::optional<Subscriber::Impl::Preview> Subscriber::Impl::preview(const Selector& selector,
                                                                   std::optional<Seconds> timeout,
                                                                   bool with_layout,
                                                                   const Cancel& cancel) {
  Preview found;
  const auto visit = [&](History& history, const ManifestPtr& manifest) {
    found.manifest = manifest;
    if (with_layout) {
      found.layout = layout_of(history, *manifest);
      found.crcs = usable_crc_list(history, *manifest, *found.layout, options_.reader.observer);
    }
    return true;
  };
  if (!await_version(selector, timeout, cancel, visit)) return std::nullopt;
  return found;
}

Subscriber::Subscriber(const Stream& stream, SubscriberOptions options) {
  if (options.base != Base::kMirror && !options.mirror.empty()) {
    fail(Code::kInvalidArgument, "a mirror folder is only for a subscriber with a mirror");
  }
  if (!(options.poll.count() > 0))
    fail(Code::kInvalidArgument, "the time between polls must be above 0");
  options.reader.seed = absolute_seed(options.reader.seed);
  for (fs::path* path : {&options.mirror, &options.spool}) {
    if (!path->empty()) *path = fs::absolute(*path);
  }
  impl_ = std::make_shared<Impl>(stream, std::move(options));
}

Subscriber::~Subscriber() {
  if (impl_->is_forked()) {
    leak(std::move(impl_));
  } else {
    impl_->end_last_update();
  }
}

std::optional<Update> Subscriber::stage(const Selector& selector, std::optional<Seconds> timeout,
                                        std::vector<TargetTensor> target, const Cancel& cancel) {
  const LiveModelPtr model = model_of(std::move(target));
  std::optional<Update> update;
  try {
    update = impl_->stage(selector, timeout,
                          impl_->options().base == Base::kTarget ? model : nullptr, cancel);
  } catch (const Retrier::OutOfTime&) {
    // The caller gets no update. The observer has already been warned of the outage.
  }
  if (update && !model->tensors().empty()) update->impl().prepare(model, cancel);
  return update;
}

std::optional<uint64_t> Subscriber::version() const { return impl_->engine()->version(); }

void Subscriber::invalidate() { impl_->invalidate(); }

}  // namespace pulse
