#include "sites/merge.h"

#include <algorithm>

#include "base/fail.h"
#include "loco/outliers.h"

namespace pulse::sites {
namespace {

// A verdict, and the reason for one that is not kMerged.
std::pair<Verdict, std::string> judge(LocoReplica& replica, const Delivery& delivery,
                                      const std::string& base, double largest_move) {
  constexpr size_t kMostReasonBytes = 200;
  const Message& message = delivery.message;
  if (!message.divergence.empty()) {
    return {Verdict::kDiverged, message.divergence.substr(0, kMostReasonBytes)};
  }
  if (message.move > largest_move) {
    return {Verdict::kDiverged, fmt::format("it moved by {:.3g}, and the limit was {:.3g}",
                                            message.move, largest_move)};
  }
  if (message.base != base) return {Verdict::kUnusable, "it started from other shared weights"};
  if (!delivery.damage.empty()) return {Verdict::kUnusable, delivery.damage};
  try {
    check_parts(replica, message.round, content_of(message), delivery.parts);
  } catch (const Error& error) {
    if (error.code() == Code::kIo) throw;  // The fault is this site's GPU's.
    return {Verdict::kUnusable, error.what()};
  }
  return {Verdict::kMerged, ""};
}

}  // namespace

void check_parts(LocoReplica& replica, uint64_t round, LocoContent content, const Parts& parts) {
  if (parts.size() != replica.segments().size()) {
    fail(Code::kCorrupt, "it has {} parts, not {}", parts.size(), replica.segments().size());
  }
  for (size_t segment = 0; segment < parts.size(); ++segment) {
    replica.check_one(round, segment, {content, parts[segment]});
  }
}

Merged merge_round(LocoReplica& replica, const Signed<Result>& last, const std::string& base,
                   const std::set<std::string>& keys, std::span<const Delivery> deliveries,
                   double anchor_backlog) {
  std::vector<double> moves;
  for (const Delivery& delivery : deliveries) moves.push_back(delivery.message.move);
  const loco::MoveLimit limit = loco::limit_moves(moves, last.usual_move, replica.weights());
  Merged merged{{.run = last.run,
                 .round = last.round + 1,
                 .parent = last.id,
                 .base = base,
                 .flush = std::ranges::all_of(
                     deliveries, [](const Delivery& one) { return one.message.flush; }),
                 .usual_move = limit.usual}};
  Result& result = merged.result;

  std::vector<const Delivery*> good;
  for (const std::string& key : keys) {
    Member& member = result.sites.emplace_back(Member{key});
    const auto sent = std::ranges::find_if(
        deliveries, [&](const Delivery& one) { return one.message.signer == key; });
    if (sent == deliveries.end()) {
      // Those who flush do so early, so the others are not late for that.
      const Member* before = last.find(key);
      member.expected = result.flush && before != nullptr && before->expected;
      member.left = before != nullptr && before->left;
      continue;
    }
    std::tie(member.verdict, member.reason) = judge(replica, *sent, base, limit.most);
    member.message = sent->message.id;
    member.left = sent->message.flush;
    member.expected = !member.left;
    if (member.verdict == Verdict::kMerged) good.push_back(&*sent);
  }

  for (size_t segment = 0; !good.empty() && segment < replica.segments().size(); ++segment) {
    std::vector<LocoInput> inputs;
    inputs.reserve(good.size());
    for (const Delivery* one : good)
      inputs.push_back({content_of(one->message), one->parts[segment]});
    merged.mean.push_back(replica.merge(result.round, segment, inputs, content_of(result)));
  }
  // A mean that the others must refuse would end the run for good.
  if (!good.empty()) {
    with_context("the sites' moves are too large, so training has diverged",
                 [&] { check_parts(replica, result.round, content_of(result), merged.mean); });
  }
  result.mean = Payload::of(merged.mean);
  result.backlog = (last.anchor ? 0 : last.backlog) + result.mean.bytes;
  result.anchor = static_cast<double>(result.backlog) >=
                  anchor_backlog * static_cast<double>(replica.weights());
  return merged;
}

}  // namespace pulse::sites
