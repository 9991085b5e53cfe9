#include "stream/watcher.h"

#include "stream/replica_record.h"

namespace pulse {
namespace {

// An idle poll asks only for the next manifest. This often a poll is thorough: it also checks the
// manifest of the version that the reader holds, and forgets what earlier polls saw.
constexpr unsigned kPollsBetweenChecks = 16;
constexpr Seconds kTimeBetweenChecks{30};

[[noreturn]] void fail_replaced(const History& history, const Position& position,
                                std::string_view how) {
  fail(Code::kStreamReplaced,
       "the stream at {} is no longer the one that had version {} under id {}: {}",
       history.stream().describe(), position.version, position.stream, how);
}

void check_same_id(const History& history, const Position& position, const Manifest& manifest) {
  if (manifest.stream == position.stream) return;
  fail_replaced(history, position, "it was replaced by a stream with id " + manifest.stream);
}

// The newest version of a replica that has yet to get the one at `position`. Empty for any other
// stream.
std::optional<uint64_t> newest_if_behind(History& history, const Position& position) {
  if (history.exists(position.version) || !may_be_behind(history)) return std::nullopt;
  const ManifestPtr head = history.head();
  check_same_id(history, position, *head);
  return head->version < position.version ? std::optional(head->version) : std::nullopt;
}

bool is_non_finite(const Manifest& manifest) {
  return manifest.non_finite && manifest.non_finite->has_diverged();
}

}  // namespace

bool confirm_position(History& history, const Position& position) {
  if (history.stored_hash(position.version) == position.manifest) return true;
  try {
    const ManifestPtr found = history.manifest(position.version);
    if (found->hash == position.manifest) return true;
    check_same_id(history, position, *found);
    fail_replaced(history, position, "it was rolled back, and has gone another way");
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    if (error.code() != Code::kNotFound) return false;
  }
  const std::optional<uint64_t> newest = history.newest(
      history.exists(position.version + 1) ? std::optional(position.version + 1) : std::nullopt);
  if (!newest) history.fail_no_stream();
  check_same_id(history, position, *history.manifest(*newest));
  if (*newest < position.version) {
    fail_replaced(history, position, fmt::format("it was rolled back to version {}", *newest));
  }
  return false;
}

void Watcher::with_selected_version(const Stream& stream, const Selector& selector,
                                    std::optional<Position>& held, const Cancel& cancel,
                                    const std::function<void(History&, const ManifestPtr&)>& go) {
  if (selector.version.has_value() + selector.step.has_value() + selector.pin.has_value() > 1) {
    fail(Code::kInvalidArgument, "choose a version, a step or a pin, not more than one");
  }
  Selector wanted = selector;
  if (is_open(selector) && !options_.channel.empty()) wanted.pin = options_.channel;
  constexpr unsigned kMostTargets = 4;
  std::exception_ptr failure;
  Hash failed{};
  for (unsigned targets = 0; targets < kMostTargets;) {
    cancel.check();
    History history(stream, options_.trust, cancel);
    ManifestPtr target;
    try {
      target = find_selected(history, wanted, held);
    } catch (const Error& error) {
      if (dynamic_cast<const Absent*>(&error) == nullptr) last_thorough_.reset();
      if (error.code() != Code::kStreamReplaced || !options_.accept_new_stream) throw;
      options_.observer.warn(fmt::format("{}; starting again from it", error.what()));
      held.reset();
      continue;
    }
    if (failure && target->hash == failed) break;
    try {
      return go(history, target);
    } catch (const Error& error) {
      // Garbage collection may have deleted the route, and a newer version may still have one.
      if (!is_damage(error)) throw;
      failure = std::current_exception();
      failed = target->hash;
      last_thorough_.reset();
      ++targets;
    }
  }
  std::rethrow_exception(failure);
}

ManifestPtr Watcher::find_selected(History& history, const Selector& selector,
                                   const std::optional<Position>& held) {
  const auto now = std::chrono::steady_clock::now();
  const bool thorough = !last_thorough_ || ++polls_since_thorough_ >= kPollsBetweenChecks ||
                        now - *last_thorough_ >= kTimeBetweenChecks;
  std::optional<uint64_t> behind_at;
  const auto confirm = [&] {
    try {
      if (held) behind_at = newest_if_behind(history, *held);
      if (held && !behind_at) confirm_position(history, *held);
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;
      last_thorough_.reset();
      throw Absent(error.what());
    }
  };
  if (thorough) {
    confirm();
    last_thorough_ = now;
    polls_since_thorough_ = 0;
    newest_seen_.reset();
    last_search_.reset();
  }
  if (behind_at) {
    last_thorough_.reset();
    newest_seen_ = behind_at;
  }
  if (behind_at && is_open(selector)) {
    if (last_selected_ && last_selected_->hash == held->manifest) return last_selected_;
    throw Absent(fmt::format(
        "the replica at {} is behind: its newest version is {}, and this reader already has {}",
        history.stream().describe(), *behind_at, held->version));
  }
  ManifestPtr found = select(history, selector, behind_at ? std::nullopt : held, thorough);
  newest_seen_ = std::max(newest_seen_.value_or(0), found->version);
  if (options_.skip_non_finite && is_open(selector)) found = newest_finite(history, found);
  if (held && found->hash != held->manifest && found->previous != held->manifest) {
    check_same_id(history, *held, *found);
    confirm();
  }
  if (options_.skip_non_finite && is_non_finite(*found)) refuse_non_finite(selector, *found);
  return last_selected_ = found;
}

ManifestPtr Watcher::newest_finite(History& history, const ManifestPtr& newest) {
  const FiniteSearch& last = last_finite_search_;
  const auto was_searched = [&](const Manifest& manifest) {
    return last.newest && last.newest->hash == manifest.hash;
  };
  ManifestPtr found = newest;
  while (is_non_finite(*found) && !was_searched(*found) && found->version > 0) {
    history.read_ahead_down(found->version - 1, newest->version, /*singles=*/2, [] { return 0; });
    found = history.manifest(found->version - 1);
  }
  if (is_non_finite(*found)) {
    found = was_searched(*found) ? last.found : nullptr;
  } else if (found != newest) {
    options_.observer.warn(fmt::format(
        "passing over the versions after {}, which have NaN or infinite weights", found->version));
  }
  last_finite_search_ = {newest, found};
  if (!found) throw Absent("every version has NaN or infinite weights");
  return found;
}

void Watcher::refuse_non_finite(const Selector& selector, const Manifest& manifest) {
  const std::string cause = fmt::format(
      "version {} has NaN or infinite weights, which this reader skips", manifest.version);
  if (!selector.pin) throw Error(Code::kInvalidArgument, cause);
  const std::string message = fmt::format("the pin {}: {}", quote(*selector.pin), cause);
  if (std::exchange(last_refused_, manifest.hash) != manifest.hash) options_.observer.warn(message);
  throw Absent(message);
}

uint64_t Watcher::find_newest(History& history, const std::optional<Position>& held,
                              bool thorough) {
  // What earlier polls saw counts only while a version is held, since a replaced stream is noticed
  // by that version's manifest.
  const std::optional<uint64_t> known =
      held ? std::optional(std::max(held->version, newest_seen_.value_or(0))) : std::nullopt;
  const std::optional<uint64_t> newest =
      !known && !thorough && !history.exists(0) ? std::nullopt : history.newest(known, thorough);
  try {
    if (!newest) history.fail_no_stream();
  } catch (const Error& error) {
    throw Absent(error.what());
  }
  newest_seen_ = newest;
  return *newest;
}

ManifestPtr Watcher::manifest(History& history, uint64_t version,
                              const std::optional<Position>& held) {
  const bool at_hand =
      held && held->version == version && last_selected_ && last_selected_->hash == held->manifest;
  return at_hand ? last_selected_ : history.manifest(version);
}

ManifestPtr Watcher::select(History& history, const Selector& selector,
                            const std::optional<Position>& held, bool thorough) {
  if (selector.pin) {
    const std::optional<VersionRecord> pin = history.pin(*selector.pin);
    if (!pin)
      throw Absent(
          fmt::format("{} has no pin {}", history.stream().describe(), quote(*selector.pin)));
    ManifestPtr found = manifest(history, pin->version, held);
    if (!pin->is_about(*found)) {
      fail(Code::kCorrupt, "the pin {} belongs to another stream", quote(*selector.pin));
    }
    return found;
  }
  if (selector.version &&
      ((held && held->version == *selector.version) || history.exists(*selector.version))) {
    return manifest(history, *selector.version, held);
  }
  const uint64_t newest = find_newest(history, held, thorough);
  if (selector.version > newest) {
    throw Absent(
        fmt::format("there is no version {}: the newest is {}", *selector.version, newest));
  }
  if (!selector.step) return manifest(history, selector.version.value_or(newest), held);

  if (!held || !last_search_ || last_search_->step != *selector.step ||
      last_search_->newest != newest) {
    last_search_ = {*selector.step, newest, history.find_step(*selector.step, newest)};
  }
  if (!last_search_->found) {
    throw Absent(fmt::format("none of versions 0 to {} has step {}", newest, *selector.step));
  }
  return manifest(history, *last_search_->found, held);
}

void Watcher::report_arrival(const VersionInfo& info) {
  if (!std::exchange(has_worked_, true) && options_.trust.keys.empty()) {
    options_.observer.note(
        "the stream is not authenticated: no key is trusted, so whoever can write to it chooses "
        "the weights");
  }
  density_.see(info, options_.observer);
}

}  // namespace pulse
