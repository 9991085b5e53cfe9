#include "sites/site.h"

#include <algorithm>
#include <cmath>

namespace pulse::sites {
namespace {

SiteOptions checked(SiteOptions options) {
  if (options.quorum == 0) fail(Code::kInvalidArgument, "quorum must be at least 1");
  if (!(options.deadline > Seconds(0)) || !std::isfinite(options.deadline.count())) {
    fail(Code::kInvalidArgument, "deadline must be above 0 seconds, and is {}",
         options.deadline.count());
  }
  return options;
}

void check_terms(const Charter& charter, const SiteOptions& options, std::string_view place) {
  for (const auto& [name, own] : options.terms) {
    const auto theirs = charter.terms.find(name);
    if (theirs != charter.terms.end() && theirs->second == own) continue;
    fail(Code::kInvalidArgument,
         "the run in {} and this site differ in {}: it is {} there and {} here; a new run needs a "
         "new location",
         place, name, theirs == charter.terms.end() ? "absent" : quote(theirs->second), quote(own));
  }
}

}  // namespace

Site::Site(LocoReplica& replica, SiteOptions options)
    : replica_(replica),
      options_(checked(std::move(options))),
      trusted_(options_.trust, options_.key.public_key()),
      store_(options_.access, trusted_, replica.segments().size(), options_.observer),
      upkeep_(store_, options_),
      pool_(options_.access.workers(1)) {
  if (const size_t keys = trusted_.all().size(); options_.quorum > keys) {
    fail(Code::kInvalidArgument, "the quorum is {}, but only {} site(s) are trusted",
         options_.quorum, keys);
  }
}

std::optional<Site::Run> Site::find_run(const Cancel& cancel) {
  FirstResult first = store_.first_result(cancel);
  // The first result says which run this is, so an anchor that was copied from another is ignored.
  const std::vector<StoredAnchor> anchors =
      store_.anchors(first.result ? first.result->run : "", cancel);
  if (first.result && !trusted_.has(first.result->signer)) first.result.reset();
  if (!anchors.empty()) return Run{anchors.back().charter, anchors.back().after, first.result};
  if (first.result) return Run{first.result->charter, *first.result, first.result};
  if (!first.is_taken) return std::nullopt;
  fail(Code::kUntrusted,
       "the first result in {} is damaged, or is not from a trusted site; trust the site that "
       "began the run, or give a new location",
       store_.describe());
}

void Site::join(const std::optional<SiteState>& saved, const Cancel& cancel) {
  store_.allow_outages_of(options_.timeout);
  store_.check_usable(cancel);
  checksum_ = replica_.shared_checksum();
  std::optional<Run> found = find_run(cancel);
  if (!found && !saved) {
    Result first{.run = random_hex(8), .anchor = true, .charter = {options_.terms, checksum_}};
    for (const std::string& key : trusted_.all()) first.sites.push_back({key});
    const Signed<Result> own = sign(first, options_.key);
    store_.offer(own, 0, cancel);
    found = find_run(cancel);
    if (found && found->newest.id == own.id) upkeep_.start(own, replica_, checksum_, own.charter);
  }
  if (!found || (saved && reopen<Result>(saved->result).run != found->newest.run)) {
    fail(Code::kWrongBase,
         "LoCo's state is of a run that is not in {}; give that run's location, or load no state",
         store_.describe());
  }
  charter_ = found->charter;
  check_terms(charter_, options_, store_.describe());
  newest_ = found->newest;
  joined_after_ = newest_round(cancel);

  if (saved) return resume(*saved, cancel);
  if (checksum_ == charter_.start) {
    last_ = found->first;
  } else {
    options_.observer.warn(fmt::format(
        "the run in {} did not begin with this site's weights, which its own will replace",
        store_.describe()));
  }
}

void Site::resume(const SiteState& saved, const Cancel& cancel) {
  Signed<Result> last = reopen<Result>(saved.result);
  if (last.round > newest_.round && !store_.holds(last, cancel)) {
    fail(Code::kWrongBase,
         "LoCo's state is of round {}, but the run in {} has reached only round {}; load an "
         "earlier state, or none",
         last.round, store_.describe(), newest_.round);
  }
  if (checksum_ != saved.checksum || !store_.holds(last, cancel)) return;
  last_ = std::move(last);
  unmerged_move_ = saved.unmerged_move;
  if (!saved.message.empty()) {
    const Delivery own{reopen<Message>(saved.message), saved.parts};
    if (own.message.signer != trusted_.own()) {
      fail(Code::kInvalidArgument, "LoCo's state was saved by another site");
    }
    if (Payload::of(own.parts) != own.message.payload) {
      fail(Code::kCorrupt, "the message in LoCo's state is damaged");
    }
    sending_ = {*last_, own};
  }
}

SiteState Site::state() const {
  if (!last_) fail(Code::kCorrupt, "LoCo has lost the shared weights, and has yet to fetch them");
  SiteState state{last_->record, checksum_, unmerged_move_};
  if (sending_) {
    state.message = sending_->own.message.record;
    state.parts = sending_->own.parts;
  }
  return state;
}

// A site that joins a run under way would hold up a round that is nearly over. It sends late
// instead, and is expected from then on.
void Site::announce(const Cancel& cancel) {
  if (last_ && last_->takes_announcements()) store_.announce(round() + 1, cancel);
  resumed_at_ = options_.access.timer->now();
  training_time_ = {};
  is_late_ = false;
}

uint64_t Site::newest_round(const Cancel& cancel) {
  store_.allow_outages_of(options_.timeout);
  trusted_.refresh(options_.observer);
  if (last_ && last_->round > newest_.round) newest_ = *last_;
  while (true) {
    try {
      if (ResultSlot slot = store_.result_after(newest_, cancel); slot.result) {
        newest_ = *std::move(slot.result);
        continue;
      }
      store_.check_kept(newest_.run, newest_.round + 1, cancel);
      return newest_.round;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      const std::vector<StoredAnchor> anchors = store_.anchors(newest_.run, cancel);
      if (anchors.empty() || anchors.back().after.round <= newest_.round) throw;
      newest_ = anchors.back().after;
    }
  }
}

void Site::catch_up(uint64_t round, const LiveModel& weights, const Cancel& cancel) {
  if (last_ && !exchanging_ && replica_.shared_checksum() != checksum_) {
    options_.observer.warn("LoCo's shared weights have changed in this site's memory");
    last_.reset();
  }
  if (exchanging_) finish(weights, cancel);
  is_late_ = is_late_ || !last_ || last_->round < round;
  follow(round, weights, cancel);
}

void Site::follow(uint64_t round, const LiveModel& weights, const Cancel& cancel) {
  std::optional<uint64_t> repaired_before;
  while (!last_ || last_->round < round) {
    if (!last_) {
      restore_or_wait(round, weights, cancel);
      continue;
    }
    const uint64_t next = last_->round + 1;
    std::optional<Closed> closed;
    try {
      closed = next_result(cancel);
    } catch (const Error& error) {
      if (is_damage(error) && restore(next, round, weights, cancel)) continue;
      throw;
    }
    if (closed->result.base == checksum_) {
      apply(*std::move(closed), weights);
      continue;
    }
    if (std::exchange(repaired_before, next) == next) {
      fail(Code::kCorrupt,
           "site {:.8} closed round {} on other weights than the store's history gives; suspect "
           "its memory",
           closed->result.signer, next);
    }
    options_.observer.warn(
        fmt::format("this site's shared weights differ from the others' before round {}", next));
    last_.reset();
  }
}

Closed Site::next_result(const Cancel& cancel) {
  const uint64_t round = last_->round + 1;
  std::optional<Closed> closed = std::exchange(closed_, std::nullopt);
  if (!closed) {
    std::optional<Signed<Result>> result = store_.result_after(*last_, cancel).result;
    if (!result) {
      fail(Code::kNotFound, "the result of round {} in {} is missing or damaged", round,
           store_.describe());
    }
    Parts mean = store_.get(RunStore::Shelf::kMeans, round, result->mean, cancel);
    closed = {*std::move(result), std::move(mean)};
  }
  if (!closed->by_this_process && !closed->mean.empty() && closed->result.base == checksum_) {
    with_context(fmt::format("the mean of round {}", round),
                 [&] { check_parts(replica_, round, content_of(closed->result), closed->mean); });
  }
  return *std::move(closed);
}

void Site::apply(Closed closed, const LiveModel& weights) {
  const Result& result = closed.result;
  const Member* own = result.find(trusted_.own());
  const Verdict verdict = own != nullptr ? own->verdict : Verdict::kAbsent;
  const bool is_from_elsewhere =
      verdict != Verdict::kAbsent && (!sending_ || own->message != sending_->own.message.id);
  // A process that ran before this one can have sent only to the round that was then open. After
  // a repair, this one meets its own messages again.
  const uint64_t explained = std::max(joined_after_ + 1, sending_ ? 0 : last_sent_to_);
  if (is_from_elsewhere && result.round > explained) {
    fail(Code::kFenced,
         "another process sent to round {} with this site's key; give each site a key of its own",
         result.round);
  }
  const std::optional<Exchange> sent = std::exchange(sending_, std::nullopt);
  const bool had_diverged = sent && sent->own.parts.empty();
  const bool is_kept = verdict == Verdict::kAbsent || verdict == Verdict::kUnusable;

  last_.reset();  // In case the weights cannot be written.
  for (size_t segment = 0; segment < replica_.segments().size(); ++segment) {
    if (sent && is_kept && !had_diverged) {
      replica_.take_back(result.round, segment,
                         {content_of(sent->own.message), sent->own.parts[segment]});
    }
    if (!closed.mean.empty()) {
      replica_.step(result.round, segment, {content_of(result), closed.mean[segment]}, weights);
    }
  }
  report_.sites = std::ranges::count(result.sites, Verdict::kMerged, &Member::verdict);
  if (is_from_elsewhere) {
    // This state is older than that message, so what it holds back has already been sent.
    restart(Outcome::kDiscarded, weights);
  } else if (had_diverged) {
    report_.outcome = Outcome::kDiscarded;
  } else if (verdict == Verdict::kDiverged) {
    restart(Outcome::kDiverged, weights);
  } else if (sent) {
    report_.outcome = is_kept ? Outcome::kKept : Outcome::kMerged;
    // A tuned message with no new move has sent nothing of an old one.
    if (!is_kept && has_moved_) unmerged_move_ = 0;
  }
  checksum_ = replica_.shared_checksum();
  last_ = std::move(closed.result);

  if (last_->round <= joined_after_) return;
  report_on(*last_);
  if (closed.by_this_process) upkeep_.start(*last_, replica_, checksum_, charter_);
}

void Site::report_on(const Result& result) const {
  for (const Member& member : result.sites) {
    if (member.reason.empty()) continue;
    options_.observer.warn(
        fmt::format("LoCo's round {} left out site {:.8}{}, which {}: {}", result.round, member.key,
                    member.key == trusted_.own() ? " (this one)" : "",
                    member.verdict == Verdict::kDiverged ? "starts again from the shared weights"
                                                         : "keeps its move",
                    quote(member.reason)));
  }
  if (result.find(trusted_.own()) == nullptr) {
    options_.observer.warn(fmt::format(
        "the site that closed LoCo's round {} does not trust this one, and ignores its moves; add "
        "the key {} to every site's `trust`",
        result.round, trusted_.own()));
  }
}

// Takes the newest whole anchor from `from_round` to `round`, or else the oldest after those.
bool Site::restore(uint64_t from_round, uint64_t round, const LiveModel& weights,
                   const Cancel& cancel) {
  std::vector<StoredAnchor> anchors = store_.anchors(newest_.run, cancel);
  std::erase_if(anchors, [&](const StoredAnchor& one) { return one.after.round < from_round; });
  std::reverse(anchors.begin(), std::ranges::find_if(anchors, [&](const StoredAnchor& one) {
                 return one.after.round > round;
               }));
  for (const StoredAnchor& anchor : anchors) {
    const uint64_t after = anchor.after.round;
    try {
      const Parts parts = store_.get(RunStore::Shelf::kStates, after, anchor.state, cancel);
      last_.reset();
      sending_.reset();
      for (size_t segment = 0; segment < parts.size(); ++segment) {
        replica_.unpack(segment, parts[segment]);
      }
      checksum_ = replica_.shared_checksum();
      if (checksum_ != anchor.shared) fail(Code::kCorrupt, "it fails its checksum");
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      // If it was collected meanwhile, there are newer ones.
      if (const uint64_t oldest = store_.oldest_kept_round(newest_.run, cancel); after < oldest) {
        return restore(oldest, round, weights, cancel);
      }
      options_.observer.warn(
          fmt::format("LoCo cannot use the anchor of round {}: {}", after, error.what()));
      continue;
    }
    restart(Outcome::kDiscarded, weights);
    last_ = anchor.after;
    options_.observer.note(fmt::format("LoCo took the shared weights of round {}", after));
    return true;
  }
  return false;
}

// The run's first anchor may still be on its way.
void Site::restore_or_wait(uint64_t round, const LiveModel& weights, const Cancel& cancel) {
  Timer& timer = *options_.access.timer;
  const Seconds limit = timer.now() + options_.timeout;
  for (bool is_first = true; !restore(0, round, weights, cancel); is_first = false) {
    if (timer.now() >= limit) {
      fail(Code::kNotFound,
           "{} holds no whole anchor of the run; start this site from the weights that the run "
           "began with",
           store_.describe());
    }
    if (is_first) options_.observer.warn("LoCo is waiting for an anchor of the shared weights");
    timer.sleep(std::min(options_.deadline, options_.timeout) / 10, cancel);
  }
}

void Site::restart(Outcome outcome, const LiveModel& weights) {
  replica_.restart(weights);
  unmerged_move_ = 0;
  report_.outcome = outcome;
}

bool Site::send(uint64_t round, LocoContent content, const LiveModel& weights) {
  if (!last_ || sending_ || last_->round + 1 < round) {
    fail(Code::kInvalidArgument, "a site must finish and catch up before it sends");
  }
  report_ = {Outcome::kKept};
  if (last_->round >= round) return true;
  last_sent_to_ = round;
  Message message{newest_.run, round, checksum_, content == LocoContent::kFlush};
  Parts parts;
  double squares = 0;
  for (size_t segment = 0; segment < replica_.segments().size(); ++segment) {
    LocoMessage part = replica_.encode(round, segment, weights, content);
    message.divergence = part.divergence;
    if (!message.divergence.empty()) break;
    squares += part.squares;
    report_.entries += part.entries;
    parts.push_back(std::move(part.bytes));
  }
  if (message.divergence.empty()) {
    for (size_t segment = 0; segment < parts.size(); ++segment) {
      replica_.commit(segment, weights, content);
    }
    message.move = unmerged_move_ = std::max(unmerged_move_, std::sqrt(squares));
    message.payload = Payload::of(parts);
    report_.message_bytes = message.payload.bytes;
  } else {
    parts.clear();
    report_.entries = 0;
    restart(Outcome::kDiscarded, weights);
  }

  // A site that missed a round sends at the start of the next, when the others still have all
  // their steps to take. They are no slower than it is.
  has_moved_ = squares > 0;
  if (has_moved_) training_time_ = options_.access.timer->now() - resumed_at_;
  sending_ = {*last_,
              {sign(message, options_.key), std::move(parts)},
              std::exchange(is_late_, false) ? training_time_ : Seconds(0)};
  resumed_at_ = options_.access.timer->now();
  start_exchange();
  return message.divergence.empty();
}

void Site::start_exchange() {
  exchanging_ = pool_.submit(
      [this] { closed_ = run_exchange(*sending_, replica_, store_, trusted_, options_, stop_); });
}

RoundReport Site::finish(const LiveModel& weights, const Cancel& cancel) {
  if (!sending_) return report_;
  const Seconds began = options_.access.timer->now();
  if (!exchanging_) {
    store_.allow_outages_of(options_.timeout);
    start_exchange();
  }
  const std::exception_ptr failure = exchanging_->outcome(cancel);
  exchanging_.reset();
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& error) {
    // An anchor may lead around it.
    const uint64_t round = sending_->own.message.round;
    if (!is_damage(error) || !restore(round, round, weights, cancel)) throw;
  }
  if (sending_) follow(sending_->own.message.round, weights, cancel);
  is_late_ = report_.outcome == Outcome::kKept;
  resumed_at_ += options_.access.timer->now() - began;
  return report_;
}

}  // namespace pulse::sites
