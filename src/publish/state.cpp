#include "publish/state.h"

#include <algorithm>

#include "checkpoint/completeness.h"
#include "publish/non_finite.h"
#include "publish/restore.h"
#include "publish/shards.h"

namespace pulse {
namespace {

PublisherOptions checked(PublisherOptions options, const Stream& stream) {
  check_options(options);
  require_writable(*stream.access().store, "publish to");
  store_patience();  // A bad setting is refused now, and not at the end of the run.
  if (!options.state.empty()) options.state = fs::absolute(options.state);
  options.spool = spool_folder(options.spool, options.state);
  return options;
}

// Does not throw if `cancel` is cancelled. The next call of `agree` does, so that every rank
// throws.
void wait_briefly(const Task& task, const Cancel& cancel) {
  constexpr Seconds kLongest{0.25};
  try {
    static_cast<void>(task.outcome(cancel.child(kLongest)));
  } catch (const Error&) {
  }
}

}  // namespace

// The arguments of one `begin`.
struct Publisher::Impl::BeginArguments {
  WeightsFrom from;
  const VersionOptions& version;
  const std::optional<std::vector<Shard>>& shards;
  const Cancel& cancel;
};

// What each rank tells the leading rank before a version begins.
struct Publisher::Impl::Readiness {
  State mirror;  // Zeros if it holds no version.
  Seconds unanswered_for{};
  bool preparing = false;
  bool has_every_shard = true;
  bool can_restore = false;
};

Publisher::Impl::Impl(Stream stream, PublisherOptions options, Mirror::Backing stateless)
    : stream_(std::move(stream)),
      options_(checked(std::move(options), stream_)),
      ranks_(options_.collective),
      store_(std::make_shared<RetryingStore>(stream_.access(), RetryingStore::Evidence::kCommit,
                                             options_.observer)),
      retrying_(with_store(stream_, store_)),
      metrics_(
          stream_, ranks_.leads() ? options_.metrics : "", [this] { return store_->failures(); },
          options_.observer),
      context_{stream_, retrying_, *store_, options_, ranks_, metrics_},
      base_model_(context_),
      mirror_(std::in_place, options_.state.empty() ? stateless : Mirror::Backing::kLastingFiles,
              options_.state.empty() ? options_.spool
              : ranks_.alone()       ? options_.state
                                     : options_.state / fmt::format("rank-{}", ranks_.rank()),
              RunOptions{options_.threads, {}, options_.observer}),
      log_(ranks_.leads() ? std::make_unique<CommitLog>(context_) : nullptr),
      upkeep_(log_ ? std::make_unique<Upkeep>(context_, *log_) : nullptr),
      queue_(context_, log_.get(), upkeep_.get()),
      anchors_(context_, log_.get(), queue_) {}

void Publisher::Impl::check_usable() const {
  if (is_forked())
    fail(Code::kInvalidArgument, "a publisher cannot be used in a forked child; make a new one");
  if (phase_ == Phase::kClosed) fail(Code::kInvalidArgument, "the publisher is closed");
  if (phase_ == Phase::kDrafting)
    fail(Code::kInvalidArgument, "the publisher is in the middle of a version");
}

void Publisher::Impl::warn_once_that_gpu_is_full(int ordinal) {
  if (std::exchange(said_gpu_is_full_, true)) return;
  options_.observer.warn(fmt::format(
      "cuda:{} has no room for the whole mirror, so the rest is in host memory, which is slower",
      ordinal));
}

LayoutPtr Publisher::Impl::layout_for(std::vector<TensorInfo> tensors, const Aliases& aliases,
                                      const Packaging& packaging) {
  if (tensors.empty()) fail(Code::kInvalidArgument, "there are no tensors to publish");
  if (!last_layout_ || last_layout_->layout->tensors() != tensors ||
      last_layout_->packaging.aliases != aliases ||
      last_layout_->packaging.side_files != packaging.side_files ||
      last_layout_->packaging.stem != packaging.stem) {
    LayoutPtr layout =
        standard_layout(std::move(tensors), aliases, packaging.side_files, packaging.stem);
    check_complete(*layout, last_layout_ ? last_layout_->layout.get() : nullptr);
    last_layout_ = {{aliases, packaging.side_files, packaging.stem}, std::move(layout)};
  }
  return last_layout_->layout;
}

std::optional<Plan> Publisher::Impl::begin(WeightsFrom from, const VersionOptions& version,
                                           const std::optional<std::vector<Shard>>& shards,
                                           const Cancel& cancel) {
  constexpr Seconds kBetweenReminders{60};
  const BeginArguments call{from, version, shards, cancel};
  store_->give_up_after(std::nullopt);
  if (version.last) store_->give_up_after(store_patience());
  if (log_ && options_.takeover && base_ != Base::kUnknown && queue_.preparation().done() &&
      queue_.waiting() == 0 && log_->seems_overtaken(cancel)) {
    base_ = Base::kUnknown;
  }
  const auto report = [&] {
    ByteWriter out;
    out.fixed(readiness(call));
    return out.take();
  };
  const auto decide_for_all = [&](const std::vector<Bytes>& messages) {
    std::vector<Readiness> ranks;
    for (const Bytes& message : messages)
      ranks.push_back(ByteReader(message, "a rank's report").fixed<Readiness>());
    return decide(call, ranks).encode();
  };
  const Timer& timer = *stream_.access().timer;
  const Seconds began = timer.now();
  for (Seconds reminder = kBetweenReminders;;) {
    Plan plan = Plan::decode(ranks_.agree(Ranks::Channel::kForeground, report, decide_for_all));
    carry_out(plan, call);
    if (plan.action == Action::kSkip) return std::nullopt;
    if (plan.action == Action::kPatch || plan.action == Action::kFull) return plan;
    if (const Seconds waited = timer.now() - began; waited >= reminder && ranks_.leads()) {
      options_.observer.warn(
          fmt::format("the trainer has waited {:.0f} s for the store", waited.count()));
      reminder = waited + kBetweenReminders;
    }
  }
}

Publisher::Impl::Readiness Publisher::Impl::readiness(const BeginArguments& call) {
  call.cancel.check();
  check_options(call.version);
  Readiness own{.unanswered_for = store_->unanswered_for(),
                .preparing = !queue_.preparation().done(),
                .can_restore = ranks_.alone() || call.shards};
  if (own.preparing) return own;
  if (call.from == WeightsFrom::kMemory)
    mirror_->check({options_.threads, call.cancel, options_.observer});
  if (mirror_->label() && (mirror_->label()->layout || !ranks_.leads()))
    own.mirror = mirror_->label()->state;
  for (const Shard& shard : call.shards ? std::span(*call.shards) : std::span<const Shard>()) {
    check_shard(shard);
    if (!ranks_.alone() && mirror_->find(shard.info, shard.begin, shard.end) == nullptr)
      own.has_every_shard = false;
  }
  return own;
}

void Publisher::Impl::take_prepared() {
  if (const std::exception_ptr failure = queue_.take_preparation_failure()) {
    base_ = Base::kUnknown;
    std::rethrow_exception(failure);
  }
  if (base_ != Base::kOpening) return;
  const CommitLog::View found = log_->view();
  newest_ = found.head;
  if (newest_) density_.see(newest_->info(), {});
  base_ = found.head_is_readable ? Base::kInStream : Base::kInMirror;
}

AnchorNeed Publisher::Impl::next_anchor_need(const BeginArguments& call) const {
  return newest_ ? anchor_need(*newest_, log_->view(), options_.anchor_every, call.version.anchor)
                 : AnchorNeed::kNone;
}

Situation Publisher::Impl::situation(const BeginArguments& call,
                                     const std::vector<Readiness>& ranks) const {
  const bool from_memory = call.from == WeightsFrom::kMemory;
  Situation now{.base = base_,
                .mirrors = Mirrors::kHoldIt,
                .can_patch = newest_ && !call.version.full && options_.codec != Codec::kDense,
                .can_restore = true};
  now.has_failure = queue_.has_failure();
  now.queue_is_full = queue_.waiting() >= (from_memory ? options_.max_pending : 1);
  now.anchor_blocks = anchors_.is_busy() && next_anchor_need(call) == AnchorNeed::kNow;
  if (from_memory && !call.version.last) {
    if (options_.skip_in_outage) now.when_behind = WhenBehind::kSkipInOutage;
    if (options_.skip_when_behind) now.when_behind = WhenBehind::kSkip;
  }
  for (const Readiness& rank : ranks) {
    if (!rank.has_every_shard) now.mirrors = std::max(now.mirrors, Mirrors::kHoldOtherShards);
    if (!newest_ || rank.mirror == State{} || rank.mirror != newest_->target)
      now.mirrors = Mirrors::kLackIt;
    now.can_restore = now.can_restore && rank.can_restore;
    now.preparing = now.preparing || rank.preparing;
    now.unanswered_for = std::max(now.unanswered_for, rank.unanswered_for);
  }
  return now;
}

Plan Publisher::Impl::decide(const BeginArguments& call, const std::vector<Readiness>& ranks) {
  constexpr size_t kStreamIdBytes = 16;
  if (std::none_of(ranks.begin(), ranks.end(), std::mem_fn(&Readiness::preparing))) take_prepared();
  const Situation now = situation(call, ranks);
  Plan plan{next_action(now), queue_.waiting()};
  plan.wants_shards = now.base == Base::kInStream && now.can_patch && !now.can_restore;
  plan.version = newest_ ? newest_->version + 1 : 0;
  if (newest_) plan.base = newest_->target;
  if (plan.action == Action::kForgetFailed) {
    if (const std::exception_ptr failure = queue_.unreported_failure()) {
      // A temporary fault has cost only a version that this one replaces, so a warning is enough.
      const Error error = as_error(failure);
      if (error.code() == Code::kUnavailable && !store_->has_given_up()) {
        options_.observer.warn(fmt::format("{}; going on with the next", error.what()));
      } else {
        plan.failure = error;
      }
    }
  }
  if (plan.action != Action::kPatch && plan.action != Action::kFull) return plan;

  plan.writer = log_->writer();
  plan.stream = newest_ ? newest_->stream : random_hex(kStreamIdBytes);
  plan.step = call.version.step.value_or(newest_ ? newest_->step + 1 : 0);
  plan.folder = keys::new_folder(plan.version, plan.writer);
  if (plan.action == Action::kPatch) {
    plan.anchor = next_anchor_need(call) != AnchorNeed::kNone && !anchors_.is_busy();
    if (call.version.anchor && !plan.anchor) log_->need_anchor(plan.version);
  }
  if (plan.anchor) plan.base_model = base_model_.for_anchor();
  if (plan.action == Action::kFull && !call.version.full && options_.codec != Codec::kDense)
    plan.base_model = base_model_.for_full_version();
  return plan;
}

// A preparation may write the mirror, so it first waits until no anchor is being read from that.
void Publisher::Impl::prepare(std::function<void(const Cancel&)> job) {
  queue_.prepare(
      [this, job = std::move(job), reading = anchors_.compression()](const Cancel& cancel) {
        // This wait ignores `cancel`, since a cancelled job must still run to tell the other ranks.
        static_cast<void>(reading.outcome(context_.stop));
        job(cancel);
      });
}

void Publisher::Impl::carry_out(const Plan& plan, const BeginArguments& call) {
  queue_.forget_all_but(plan.waiting);
  switch (plan.action) {
    case Action::kSkip:
      metrics_.skipped();
      if (!std::exchange(last_was_skipped_, true) && ranks_.leads()) {
        const char* message = "skipping steps while the store is behind";
        options_.skip_when_behind ? options_.observer.note(message)
                                  : options_.observer.warn(message);
      }
      return;
    case Action::kPatch:
    case Action::kFull:
      return;
    case Action::kForgetFailed:
      forget_versions({});
      if (!plan.failure) return;
      unreported_ = nullptr;
      throw Error(*plan.failure);
    case Action::kOpen:
      base_ = Base::kOpening;
      if (!log_) return;
      return prepare([this](const Cancel& cancel) {
        log_->open(cancel);
        base_model_.follow(log_->view(), cancel);
      });
    case Action::kRestore:
      base_ = Base::kInMirror;
      return prepare([this, plan, shards = call.shards](const Cancel& cancel) {
        restore_mirror(*mirror_, {plan.version - 1, plan.base, shards, base_model_.seed()},
                       retrying_, options_, ranks_, cancel);
      });
    case Action::kAwaitPreparation:
      return wait_briefly(queue_.preparation(), call.cancel);
    case Action::kAwaitCommit:
      return wait_briefly(queue_.oldest_commit(), call.cancel);
    case Action::kAwaitAnchor:
      return wait_briefly(anchors_.upload(), call.cancel);
  }
}

void Publisher::Impl::forget_versions(const Cancel& cancel) {
  queue_.wait_for_all(cancel);
  if (queue_.has_failure()) {
    base_ = Base::kUnknown;
    unreported_ = queue_.unreported_failure();
  }
  queue_.forget_all_but(0);
}

std::shared_ptr<Upload> Publisher::Impl::start_draft(const Plan& plan) {
  std::shared_ptr<Upload> upload = queue_.new_upload(plan.folder, plan.action == Action::kFull);
  phase_ = Phase::kDrafting;
  return upload;
}

const Mirror& Publisher::Impl::mirror(const Cancel& cancel) const {
  static_cast<void>(queue_.preparation().outcome(cancel));
  return *mirror_;
}

Mirror& Publisher::Impl::take_mirror(const Cancel& cancel) {
  static_cast<void>(anchors_.compression().outcome(cancel));
  if (mirror_->label()) last_mirror_layout_ = mirror_->label()->layout;
  mirror_->clear_label();
  base_ = Base::kInMirror;
  return *mirror_;
}

void Publisher::Impl::forget_damaged_mirror() {
  mirror_->forget_damaged("its weights have changed", options_.observer);
  base_ = Base::kInStream;
}

Manifest Publisher::Impl::draft_manifest(const Plan& plan, const VersionOptions& version,
                                         const VersionSummary& read, bool on_base) const {
  const bool full = plan.action == Action::kFull;
  Manifest draft;
  draft.stream = plan.stream;
  draft.version = plan.version;
  draft.step = plan.step;
  draft.writer = plan.writer;
  draft.metadata = version.metadata;
  if (!full) draft.base = plan.base;
  draft.target = read.state;
  draft.codec = full && !on_base ? Codec::kDense : options_.codec;
  draft.values_follow = full && options_.codec != Codec::kContext;
  draft.counts = read.counts;
  draft.data.bytes = read.bytes;
  draft.data.on_base = full && on_base;
  draft.non_finite = read.non_finite;
  if (options_.key) draft.signer = options_.key->public_key();
  if (!ranks_.leads()) return draft;

  draft.base_model = base_model_.named();
  draft.reverts_to = reverts_to_;
  const bool steps_go_on = newest_ && newest_->step <= plan.step && newest_->target != State{};
  draft.run_start = steps_go_on ? newest_->run_start : plan.version;
  draft.last_full = full ? plan.version : newest_->last_full;
  draft.anchor_started = full || plan.anchor ? plan.version : newest_->anchor_started;
  draft.retention = options_.retention.value_or(newest_ ? newest_->retention : Retention{});
  return draft;
}

Receipt Publisher::Impl::send(const Plan& plan, const VersionOptions& version,
                              const VersionSummary& read, PendingVersion pending) {
  end_draft();
  const bool on_base = pending.base_model != nullptr;
  if (ranks_.leads() && (plan.anchor || plan.action == Action::kFull))
    base_model_.note_full_copy(on_base);
  pending.draft = draft_manifest(plan, version, read, on_base);
  pending.draft.sha256 = pending.sha256;
  const std::shared_ptr<Receipt::Impl> receipt = pending.receipt;
  receipt->info = pending.draft.info();
  receipt->starts_anchor = plan.anchor;
  if (ranks_.leads()) {
    newest_ = pending.draft;
    if (last_mirror_layout_)
      warn_of_vanished(*last_mirror_layout_, *pending.layout, options_.observer);
    density_.see(receipt->info, options_.observer);
    warn_of_non_finite(receipt->info, options_.observer);
  }
  unreported_ = nullptr;
  last_was_skipped_ = false;
  has_sent_ = true;
  metrics_.encoded(receipt->encode_time);
  queue_.add(pending);
  if (plan.anchor) anchors_.start(pending, *mirror_);
  set_label_or_warn(*mirror_, {read.state, ranks_.leads() ? pending.layout : nullptr},
                    options_.observer);
  return Receipt(receipt);
}

void Publisher::Impl::end_draft() {
  if (phase_ == Phase::kDrafting) phase_ = Phase::kIdle;
}

bool Publisher::Impl::may_build_on_winner() const { return log_->view().may_follow_winner; }

void Publisher::Impl::flush(const Cancel& cancel) {
  forget_versions(cancel);
  if (upkeep_ && anchors_.is_busy()) upkeep_->note_new_anchor();
  const std::exception_ptr anchor_failure = anchors_.finish(cancel);
  if (upkeep_ && !store_->has_given_up()) upkeep_->finish(cancel);
  if (unreported_) std::rethrow_exception(std::exchange(unreported_, nullptr));
  if (anchor_failure) std::rethrow_exception(anchor_failure);
}

void Publisher::Impl::close(const Cancel& cancel) {
  std::exception_ptr failure;
  try {
    store_->give_up_after(store_patience());
    const std::exception_ptr not_opened = queue_.drop_preparation(cancel);
    flush(cancel);
    if (last_was_skipped_ && not_opened && as_error(not_opened).code() != Code::kCancelled)
      std::rethrow_exception(not_opened);
    if (last_was_skipped_ && !has_sent_)
      fail(Code::kUnavailable, "every step was skipped, since the store at {} did not answer",
           stream_.describe());
  } catch (...) {
    failure = std::current_exception();
  }
  phase_ = Phase::kClosed;
  context_.stop.cancel();
  queue_.join();
  anchors_.join();
  if (upkeep_) upkeep_->join();
  if (log_) log_->close(!cancel.cancelled(), crashed_);
  base_model_.release_if_unused(cancel);
  mirror_.reset();
  metrics_.close();
  if (last_was_skipped_ && !failure && log_) {
    options_.observer.warn(
        "the last step was skipped, so the stream ends with older weights; mark a run's last "
        "version as such, and it never is");
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace pulse
