#include "publish/plan.h"

#include "tensor/json_walk.h"

namespace pulse {

Action next_action(const Situation& now) {
  // A request that is unanswered for this long counts as an outage. A caller that must never wait
  // gets the shorter time.
  const Seconds patience(now.when_behind == WhenBehind::kSkip ? 2 : 5);
  const bool leaves_outage = now.when_behind != WhenBehind::kWait && now.unanswered_for > patience;
  const bool leaves_uploads = now.when_behind == WhenBehind::kSkip || leaves_outage;

  if (now.preparing) return leaves_outage ? Action::kSkip : Action::kAwaitPreparation;
  if (now.has_failure) return Action::kForgetFailed;
  if (now.base == Base::kUnknown) return Action::kOpen;
  if (now.queue_is_full) return leaves_uploads ? Action::kSkip : Action::kAwaitCommit;
  if (!now.can_patch) return Action::kFull;
  if (now.base == Base::kInStream && now.can_restore && now.mirrors != Mirrors::kHoldIt)
    return Action::kRestore;
  if (now.mirrors == Mirrors::kLackIt) return Action::kFull;
  return now.anchor_blocks && !leaves_uploads ? Action::kAwaitAnchor : Action::kPatch;
}

Bytes Plan::encode() const {
  ByteWriter out;
  out.fixed(action);
  out.varint(waiting);
  out.varint(failure ? 1 : 0);
  if (failure) {
    out.fixed(failure->code());
    out.text(failure->what());
  }
  out.varint(anchor ? 1 : 0);
  out.varint(wants_shards ? 1 : 0);
  for (const std::string& text : {stream, writer, folder}) out.text(text);
  out.varint(version);
  out.varint(step);
  out.fixed(base);
  out.text(base_model ? base_model->to_text() : "");
  return out.take();
}

Plan Plan::decode(ByteView bytes) {
  ByteReader in(bytes, "the leading rank's plan");
  Plan plan{in.fixed<Action>(), in.varint()};
  if (in.varint() != 0) plan.failure = Error{in.fixed<Code>(), in.text()};
  plan.anchor = in.varint() != 0;
  plan.wants_shards = in.varint() != 0;
  for (std::string* text : {&plan.stream, &plan.writer, &plan.folder}) *text = in.text();
  plan.version = in.varint();
  plan.step = in.varint();
  plan.base = in.fixed<State>();
  if (const std::string text = in.text(); !text.empty())
    plan.base_model = BaseModel::from_text(text);
  in.expect_end();
  return plan;
}

AnchorNeed anchor_need(const Manifest& newest, const CommitLog::View& log, uint64_t anchor_every,
                       bool asked) {
  constexpr uint64_t kLongestChain = 256;
  const uint64_t version = newest.version + 1;
  if (asked ||
      (anchor_every != 0 && version / anchor_every > newest.anchor_started / anchor_every)) {
    return AnchorNeed::kNow;
  }
  const uint64_t newest_copy = std::max(log.anchor.version, newest.last_full);
  const bool unmet = std::max(log.anchor_needed_from, newest.anchor_started) > newest_copy;
  // An anchor on a base is cheap to store, so they come twice as often, which shortens a new
  // worker's route. But the first ones are tiny, and each still costs a pass over the model and its
  // base.
  constexpr uint64_t kLeastShare = 100;
  const uint64_t enough =
      log.anchor.on_base ? std::max(log.anchor.bytes / 2, newest.counts.dense_bytes / kLeastShare)
                         : log.anchor.bytes;
  const bool patches_add_up = log.head && newest_copy == log.anchor.version &&
                              log.head->patch_bytes - log.anchor.patch_bytes >= enough;
  const bool due = anchor_every == 0 && (patches_add_up || version - newest_copy >= kLongestChain);
  return unmet || due ? AnchorNeed::kWhenFree : AnchorNeed::kNone;
}

void check_options(const PublisherOptions& options) {
  if (options.max_pending == 0) fail(Code::kInvalidArgument, "max_pending must be at least 1");
  if (options.retention && options.retention->versions == 0) {
    fail(Code::kInvalidArgument, "retention must keep at least 1 version");
  }
  if (!options.base.empty() && options.codec == Codec::kDense) {
    fail(Code::kInvalidArgument, "the dense codec makes no patches, so it cannot build on a base");
  }
  if (options.sha256 && options.collective && options.collective->size() > 1) {
    fail(Code::kInvalidArgument,
         "a sharded trainer cannot store the SHA-256 of all weights, as no rank has them all");
  }
}

void check_options(const VersionOptions& version) {
  constexpr uint64_t kMostMetadata = 16 * kKiB;
  uint64_t bytes = 0;
  for (const auto& [name, value] : version.metadata) {
    if (!is_utf8(name) || !is_utf8(value))
      fail(Code::kInvalidArgument, "the metadata {} is not UTF-8", quote(name));
    bytes += name.size() + value.size();
  }
  if (bytes > kMostMetadata) {
    fail(Code::kInvalidArgument, "the metadata takes {} bytes, over the limit of {}", bytes,
         kMostMetadata);
  }
}

}  // namespace pulse
