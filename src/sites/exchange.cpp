#include "sites/exchange.h"

#include <algorithm>

namespace pulse::sites {
namespace {

using Shelf = RunStore::Shelf;

class Waiter {
 public:
  Waiter(const Exchange& exchange, LocoReplica& replica, RunStore& store,
         const TrustedKeys& trusted, const SiteOptions& options, const Cancel& cancel)
      : exchange_(exchange),
        last_(exchange.last),
        round_(last_.round + 1),
        replica_(replica),
        store_(store),
        trusted_(trusted),
        options_(options),
        timer_(*options.access.timer),
        cancel_(cancel) {}

  Closed run() {
    if (ResultSlot slot = store_.result_after(last_, cancel_); slot.result) {
      return closed_by(*std::move(slot.result));
    }
    const Delivery& own = exchange_.own;
    store_.put(Shelf::kMoves, round_, own.message.payload, own.parts, cancel_);
    store_.put(own.message, cancel_);
    sent_at_ = timer_.now();
    due_ = sent_at_ + options_.deadline + exchange_.head_start;
    while (true) {
      // In this order, so that a later round's message proves that the result should be there.
      const std::vector<Arrival> arrivals = store_.arrivals(cancel_);
      ResultSlot slot = store_.result_after(last_, cancel_);
      if (slot.result) return closed_by(*std::move(slot.result));
      take_in(arrivals);
      const std::optional<Seconds> turn = own_turn();
      if (turn && timer_.now() >= *turn && try_to_close(slot.number)) continue;
      pause(turn);
    }
  }

 private:
  Closed closed_by(Signed<Result> result) {
    if (result.id == offered_id_) return {std::move(result), std::move(offered_mean_), true};
    Parts mean = store_.get(Shelf::kMeans, round_, result.mean, cancel_);
    return {std::move(result), std::move(mean)};
  }

  void take_in(const std::vector<Arrival>& arrivals) {
    senders_ = {{trusted_.own(), {}}};
    awaited_.clear();
    for (const Member& member : last_.sites) {
      if (member.expected && trusted_.has(member.key)) awaited_.insert(member.key);
    }
    for (const Arrival& arrival : arrivals) {
      if (arrival.round < round_ || forged_.contains(name_of(arrival))) continue;
      if (arrival.message.empty()) {
        // It is not signed, so a stranger could otherwise delay every round with one.
        if (arrival.round == round_ && last_.takes_announcements()) awaited_.insert(arrival.site);
      } else if (arrival.round == round_) {
        senders_.emplace(arrival.site, arrival);
      } else if (read(arrival)) {
        fail(Code::kNotFound, "the result of round {} is missing or damaged", round_);
      }
    }
    std::erase_if(awaited_, [&](const std::string& site) { return senders_.contains(site); });
  }

  // Sites that have finished count towards the quorum. They do not for one that had finished too
  // and now trains on, since they are then likely to return as well.
  [[nodiscard]] size_t present() const {
    const Member* own = last_.find(trusted_.own());
    if (own != nullptr && own->left && !exchange_.own.message.flush) return senders_.size();
    return senders_.size() + std::ranges::count_if(last_.sites, [&](const Member& one) {
             return one.left && !senders_.contains(one.key);
           });
  }

  // When this site is to close the round, once it can be closed. The senders take turns a deadline
  // apart, in an order that shifts with each round so that they share the work. Those who were in
  // the last round go first, since the others may have a slow link.
  std::optional<Seconds> own_turn() {
    const Seconds now = timer_.now();
    if (present() < options_.quorum || (!awaited_.empty() && now < due_)) {
      ready_at_.reset();
      return std::nullopt;
    }
    if (!ready_at_) ready_at_ = now;
    std::vector<Member> order = last_.sites;
    const auto others = std::stable_partition(order.begin(), order.end(),
                                              [](const Member& one) { return one.expected; });
    if (const auto regulars = static_cast<uint64_t>(others - order.begin()); regulars != 0) {
      std::rotate(order.begin(), order.begin() + static_cast<ptrdiff_t>(round_ % regulars), others);
    }
    std::erase_if(order, [&](const Member& one) { return !senders_.contains(one.key); });
    const auto own = std::ranges::find(order, trusted_.own(), &Member::key);
    if (own == order.end()) return std::nullopt;
    return *ready_at_ + options_.deadline * (own - order.begin());
  }

  // False if this site must not close it. Otherwise the store is worth another look at once.
  bool try_to_close(unsigned slot) {
    std::vector<Delivery> deliveries{exchange_.own};
    for (const auto& [site, arrival] : senders_) {
      if (site == trusted_.own()) continue;
      std::optional<Signed<Message>> message = read(arrival);
      if (!message) return true;
      deliveries.push_back({*std::move(message)});
    }
    const std::string& base = exchange_.own.message.base;
    const auto agreeing = std::ranges::count_if(
        deliveries, [&](const Delivery& one) { return one.message.base == base; });
    is_outvoted_ = 2 * static_cast<size_t>(agreeing) < deliveries.size();
    if (is_outvoted_) return false;

    for (Delivery& delivery : std::span(deliveries).subspan(1)) {
      try {
        delivery.parts = store_.get(Shelf::kMoves, round_, delivery.message.payload, cancel_);
      } catch (const Error& error) {
        if (!is_damage(error)) throw;
        // Messages are deleted as soon as someone else has closed the round.
        if (store_.result_after(last_, cancel_).result) return true;
        delivery.damage = error.what();
      }
    }
    warn_of_twins(deliveries);
    store_.check_kept(last_.run, round_, cancel_);
    Merged merged =
        merge_round(replica_, last_, base, trusted_.all(), deliveries, options_.anchor_backlog);
    const Signed<Result> result = sign(merged.result, options_.key);
    store_.put(Shelf::kMeans, round_, result.mean, merged.mean, cancel_);
    store_.offer(result, slot, cancel_);
    offered_id_ = result.id;
    offered_mean_ = std::move(merged.mean);
    return true;
  }

  void warn_of_twins(const std::vector<Delivery>& deliveries) const {
    const Signed<Message>& own = exchange_.own.message;
    for (const Delivery& other : std::span(deliveries).subspan(1)) {
      if (own.move == 0 || other.message.move != own.move || other.message.payload != own.payload)
        continue;
      options_.observer.warn(fmt::format(
          "site {:.8} took exactly this site's steps in LoCo's round {}, so one of the two adds "
          "nothing; give each its own data or seed",
          other.message.signer, round_));
    }
  }

  static std::string name_of(const Arrival& arrival) {
    return fmt::format("{}-{}-{}", arrival.round, arrival.site, arrival.message);
  }

  std::optional<Signed<Message>> read(const Arrival& arrival) {
    std::optional<Signed<Message>> message = store_.get(arrival, last_.run, cancel_);
    if (!message) forged_.insert(name_of(arrival));
    return message;
  }

  [[nodiscard]] std::string obstacle() const {
    if (present() < options_.quorum) {
      return fmt::format("{} site(s) have sent, and the quorum is {}", present(), options_.quorum);
    }
    if (is_outvoted_) return "most sites hold other shared weights than this one";
    if (last_.find(trusted_.own()) == nullptr) {
      return "the last round's closer did not trust this site's key, so it cannot close this one";
    }
    return "no site has closed it";
  }

  // Looks often at first, and then at a quarter of the time waited so far. It starts again
  // when the round can be closed, since the result is then near.
  void pause(std::optional<Seconds> turn) {
    constexpr Seconds kShortest{0.005};
    constexpr Seconds kLongest{1};
    const Seconds now = timer_.now();
    if (now >= due_ + options_.timeout) {
      fail(Code::kUnavailable, "round {} in {} is still open after {:.0f} s: {}", round_,
           store_.describe(), (now - sent_at_).count(), obstacle());
    }
    if (now >= due_ && (!turn || is_outvoted_) && !std::exchange(has_warned_, true)) {
      options_.observer.warn(fmt::format("LoCo's round {} is still open: {}", round_, obstacle()));
    }
    Seconds delay = std::min((now - ready_at_.value_or(sent_at_)) / 4, kLongest);
    for (const Seconds moment : {due_, turn.value_or(due_)}) {
      if (moment > now) delay = std::min(delay, moment - now);
    }
    timer_.sleep(std::max(delay, kShortest), cancel_);
  }

  const Exchange& exchange_;
  const Signed<Result>& last_;
  const uint64_t round_;
  LocoReplica& replica_;
  RunStore& store_;
  const TrustedKeys& trusted_;
  const SiteOptions& options_;
  Timer& timer_;
  const Cancel& cancel_;

  Seconds sent_at_{};
  Seconds due_{};
  std::optional<Seconds> ready_at_;
  std::map<std::string, Arrival> senders_;
  std::set<std::string> awaited_;
  std::set<std::string> forged_;
  bool is_outvoted_ = false;
  bool has_warned_ = false;
  std::string offered_id_;
  Parts offered_mean_;
};

}  // namespace

Closed run_exchange(const Exchange& exchange, LocoReplica& replica, RunStore& store,
                    const TrustedKeys& trusted, const SiteOptions& options, const Cancel& cancel) {
  return Waiter(exchange, replica, store, trusted, options, cancel).run();
}

}  // namespace pulse::sites
