// How the ranks agree on what the next version is.
#include <algorithm>

#include "holder/mirror_holder.h"
#include "holder/shards_holder.h"
#include "publish/shards.h"
#include "publish/state.h"
#include "receive/catch_up.h"

namespace pulse {
namespace {

using Action = Plan::Action;

// What a rank says of its mirror.
struct Readiness {
  State state;  // Zeros if it is unsettled.
  bool has_every_shard = false;
  bool can_restore = false;
};

}  // namespace

Plan Publisher::Impl::agree_on_plan(const VersionOptions& version,
                                    const std::optional<std::vector<Shard>>& shards,
                                    const Cancel& cancel) {
  const auto report = [&] {
    cancel.check();
    check_options(version);
    Readiness own{{}, true, ranks.alone() || shards};
    if (mirror->label() && (mirror->label()->layout || !ranks.leads()))
      own.state = mirror->label()->state;
    for (const Shard& shard : shards ? std::span(*shards) : std::span<const Shard>()) {
      check_shard(shard);
      if (!ranks.alone() && mirror->find(shard.info, shard.begin, shard.end) == nullptr)
        own.has_every_shard = false;
    }
    ByteWriter out;
    out.fixed(own);
    return out.take();
  };
  Plan plan = Plan::decode(
      ranks.agree(Ranks::Channel::kForeground, report, [&](const std::vector<Bytes>& messages) {
        return decide_plan(version, messages, cancel).encode();
      }));
  // Whether and when a failure is thrown is the leader's to say.
  if (plan.drained) static_cast<void>(outbox.drain({}));
  outbox.waiting();
  if (plan.failure) throw Error(*plan.failure);
  if (plan.action == Action::kRestore)
    plan.action = restore(plan, shards, cancel) ? Action::kPatch : Action::kFull;
  if (plan.action == Action::kFull) plan.anchor = false;
  return plan;
}

void Publisher::Impl::find_tip(const Cancel& cancel) {
  ledger->settle(cancel);
  if (ledger->view().must_open || (options.takeover && ledger->is_overtaken(cancel))) {
    ledger->open(cancel);
    may_restore = true;
  }
  const Ledger::View view = ledger->view();
  tip = view.head;
  may_restore = may_restore && view.head_is_readable;
}

Plan Publisher::Impl::decide_plan(const VersionOptions& version, const std::vector<Bytes>& messages,
                                  const Cancel& cancel) {
  while (outbox.waiting() >= options.max_pending && !outbox.has_failure()) {
    if (options.skip_when_behind) return {Action::kSkip};
    outbox.wait_for_oldest(cancel);
  }
  const bool drained = outbox.has_failure();
  if (const std::exception_ptr failure = drained ? outbox.drain(cancel) : nullptr) {
    return {Action::kSkip, drained, as_error(failure)};
  }
  try {
    if (outbox.waiting() == 0) find_tip(cancel);
  } catch (const Error& error) {
    return {Action::kSkip, drained, error};
  }

  constexpr size_t kStreamIdBytes = 16;
  Plan plan{Action::kFull, drained};
  plan.writer = ledger->writer();
  plan.stream = tip ? tip->stream : random_hex(kStreamIdBytes);
  plan.version = tip ? tip->version + 1 : 0;
  plan.step = version.step.value_or(tip ? tip->step + 1 : 0);
  plan.folder = keys::new_folder(plan.version, plan.writer);
  if (!tip || version.full || options.codec == Codec::kDense) return plan;

  plan.base = tip->target;
  Readiness all{plan.base, true, may_restore};
  for (const Bytes& message : messages) {
    const auto rank = ByteReader(message, "a rank's report").fixed<Readiness>();
    if (rank.state != plan.base) all.state = {};
    all.has_every_shard = all.has_every_shard && rank.has_every_shard;
    all.can_restore = all.can_restore && rank.can_restore;
  }
  const bool in_step = all.state != State{};
  if (all.can_restore && !(in_step && all.has_every_shard)) {
    plan.action = Action::kRestore;
  } else if (in_step) {
    plan.action = Action::kPatch;
  } else {
    return plan;
  }
  const AnchorNeed need = anchor_need(*tip, ledger->view(), options.anchor_every, version.anchor);
  if (need == AnchorNeed::kNow && (version.anchor || !options.skip_when_behind))
    outbox.wait_for_anchor(cancel);
  plan.anchor = need != AnchorNeed::kNone && !outbox.anchor_in_flight();
  return plan;
}

bool Publisher::Impl::restore(const Plan& plan, const std::optional<std::vector<Shard>>& shards,
                              const Cancel& cancel) {
  LayoutPtr layout;
  const auto give_up = [&](const Error& error) {
    options.observer.warn(
        fmt::format("sending a full version, as the last could not be rebuilt: {}", error.what()));
    return Bytes();
  };
  const auto report = [&] {
    outbox.release_mirror(cancel);
    try {
      // A digest can be forged, so a signer builds only on what it signed.
      Trust trust;
      if (options.key) trust.keys = {options.key->public_key()};
      History history(stream, trust, cancel);
      const ManifestPtr last = history.manifest(plan.version - 1);
      std::unique_ptr<Holder> holder;
      if (ranks.alone()) {
        holder = std::make_unique<MirrorHolder>(*mirror, MirrorHolder::Options{.recognise = true});
      } else {
        holder = std::make_unique<ShardsHolder>(*mirror, *shards);
      }
      const CaughtUp version = catch_up(*holder, history, last,
                                        {{options.spool, {}, !ranks.alone(), options.observer},
                                         {options.threads, cancel, options.observer}});
      version.staged->commit(*last);
      layout = version.staged->decoded.weights->layout();
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      return give_up(error);
    }
    ByteWriter out;
    write_slots(out, mirror->slots());
    return out.take();
  };
  const auto decide = [&](const std::vector<Bytes>& messages) {
    try {
      ShardTable table;
      for (const Bytes& message : messages) {
        if (message.empty()) return Bytes();
        ByteReader in(message, "a rank's shards");
        table.read(in);
      }
      if (State{table.digest(*layout), layout->files_digest()} != plan.base) {
        fail(Code::kCorrupt, "the ranks' shards of it have the wrong digest");
      }
    } catch (const Error& error) {
      return give_up(error);
    }
    return Bytes{1};
  };
  if (ranks.agree(Ranks::Channel::kForeground, report, decide).empty()) return false;
  settle_or_warn(*mirror, {plan.base, ranks.leads() ? layout : nullptr}, options.observer);
  return true;
}

}  // namespace pulse
