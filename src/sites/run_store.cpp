#include "sites/run_store.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "stream/signing.h"

namespace pulse::sites {
namespace {

constexpr std::string_view kOpenPrefix = "open/";
constexpr std::string_view kResultsPrefix = "results/";
constexpr std::string_view kAnchorsPrefix = "anchors/";
constexpr std::array<std::string_view, 3> kShelfPrefixes{"moves/", "means/", "states/"};
constexpr size_t kRoundDigits = 12;
constexpr std::string_view kComing = "coming";
// Strangers' objects in a round's first slots are passed over, up to this many.
constexpr unsigned kMostSlots = 100;

std::string key_in(std::string_view prefix, uint64_t round, std::string_view rest) {
  return fmt::format("{}{:0{}}-{}", prefix, round, kRoundDigits, rest);
}

std::optional<uint64_t> round_in(std::string_view prefix, std::string_view key) {
  return parse_decimal(key.substr(prefix.size(), kRoundDigits));
}

std::string_view prefix_of(RunStore::Shelf shelf) {
  return kShelfPrefixes.at(static_cast<size_t>(shelf));
}

std::string part_key(RunStore::Shelf shelf, uint64_t round, const Payload& payload, size_t part) {
  return key_in(prefix_of(shelf), round, fmt::format("{:.16}-{}", payload.sha256, part));
}

std::string result_key(uint64_t round, unsigned slot) {
  return key_in(kResultsPrefix, round, fmt::format("{}.json", slot));
}

std::string arrival_key(const Arrival& arrival) {
  return key_in(kOpenPrefix, arrival.round,
                fmt::format("{}-{}", arrival.site,
                            arrival.message.empty() ? kComing : std::string_view(arrival.message)));
}

}  // namespace

RunStore::RunStore(const StreamAccess& access, TrustedKeys& trusted, size_t segments,
                   Observer observer)
    : access_(access),
      store_(access, RetryingStore::Evidence::kCommit, std::move(observer)),
      trusted_(trusted),
      segments_(segments) {}

void RunStore::allow_outages_of(Seconds patience) {
  store_.give_up_after(std::nullopt);
  store_.give_up_after(patience);
}

void RunStore::check_usable(const Cancel& cancel) {
  require_writable(store_, "meet other sites in");
  if (!honours_create_only(store_, cancel)) {
    fail(Code::kUnsupported,
         "{} has no conditional writes, so two sites could end a round in different ways; use "
         "another store",
         describe());
  }
  store_.mark_as_working();
}

template <typename Open>
auto RunStore::read_record(const std::string& key, const Cancel& cancel, const Open& open)
    -> std::optional<decltype(open(ByteView()))> {
  constexpr int kAgreeingReads = 3;
  constexpr int kMostReads = 30;
  Bytes last;
  for (int reads = 0, agreeing = 0; reads < kMostReads; ++reads) {
    std::optional<Bytes> bytes;
    try {
      bytes = store_.get(key, {2 * kMaxRecordBytes, true}, cancel);
    } catch (const Error& error) {
      if (error.code() != Code::kCorrupt) throw;
      bytes.emplace();  // It is too long to be a record.
    }
    if (!bytes) return std::nullopt;
    received_ += bytes->size();
    auto opened = open(*bytes);
    agreeing = *bytes == last ? agreeing + 1 : 1;
    if (opened || agreeing == kAgreeingReads) return std::make_optional(std::move(opened));
    last = *std::move(bytes);
  }
  fail(Code::kUnavailable, "{} gives other bytes for {} at each read", describe(), key);
}

void RunStore::put_record(const std::string& key, ByteView record, const Cancel& cancel) {
  store_.put(key, record, false, cancel);
  sent_ += record.size();
}

// Names come from contents, so a second writer of one writes the same bytes.
void RunStore::put(Shelf shelf, uint64_t round, const Payload& payload, const Parts& parts,
                   const Cancel& cancel) {
  parallel_for(parts.size(), access_.transfers, [&](unsigned, size_t part) {
    store_.put(part_key(shelf, round, payload, part), parts[part], false, cancel);
  });
  if (shelf != Shelf::kStates) sent_ += payload.bytes;
}

Parts RunStore::get(Shelf shelf, uint64_t round, const Payload& payload, const Cancel& cancel) {
  return with_retries(access_, cancel, [&](bool fresh) {
    Parts parts(payload.empty() ? 0 : segments_);
    parallel_for(parts.size(), access_.transfers, [&](unsigned, size_t part) {
      const std::string key = part_key(shelf, round, payload, part);
      std::optional<Bytes> bytes = store_.get(key, {payload.bytes, fresh}, cancel);
      if (!bytes) fail(Code::kNotFound, "{} is missing", key);
      if (shelf != Shelf::kStates) received_ += bytes->size();
      parts[part] = *std::move(bytes);
    });
    if (Payload::of(parts) != payload) {
      fail(Code::kCorrupt, "{} or a later part is damaged", part_key(shelf, round, payload, 0));
    }
    return parts;
  });
}

void RunStore::announce(uint64_t round, const Cancel& cancel) {
  put_record(arrival_key({round, trusted_.own()}), view_of("\n"), cancel);
}

void RunStore::put(const Signed<Message>& message, const Cancel& cancel) {
  put_record(arrival_key({message.round, message.signer, message.id}), message.record, cancel);
}

std::vector<Arrival> RunStore::arrivals(const Cancel& cancel) {
  std::vector<Arrival> found;
  for (const StoredObject& object : store_.list(std::string(kOpenPrefix), cancel)) {
    const std::string& key = object.key;
    const size_t site_at = kOpenPrefix.size() + kRoundDigits + 1;
    const size_t last_dash = key.rfind('-');
    const std::optional<uint64_t> round = round_in(kOpenPrefix, key);
    if (!round || last_dash == std::string::npos || last_dash < site_at) continue;
    Arrival arrival{*round, key.substr(site_at, last_dash - site_at), key.substr(last_dash + 1)};
    if (arrival.message == kComing) arrival.message.clear();
    if (trusted_.has(arrival.site) && arrival_key(arrival) == key) found.push_back(arrival);
  }
  return found;
}

std::optional<Signed<Message>> RunStore::get(const Arrival& arrival, const std::string& run,
                                             const Cancel& cancel) {
  std::optional<Signed<Message>> message =
      read_record(arrival_key(arrival), cancel, [&](ByteView record) {
        return verify<Message>(record, [&](const std::string& key) { return key == arrival.site; });
      }).value_or(std::nullopt);
  if (!message || message->run != run || message->round != arrival.round) return std::nullopt;
  return message;
}

FirstResult RunStore::first_result(const Cancel& cancel) {
  auto found = read_record(result_key(0, 0), cancel, [](ByteView record) {
    return verify<Result>(record, [](const std::string&) { return true; });
  });
  if (!found) return {};
  if (*found && (*found)->round != 0) found->reset();
  return {*std::move(found), true};
}

// Whether a record is the round's result must not depend on who reads it, or two sites could take
// different ones. So the last result says who may sign, and this site's own trust can only stop it.
ResultSlot RunStore::result_after(const Signed<Result>& last, const Cancel& cancel) {
  const uint64_t round = last.round + 1;
  for (unsigned slot = 0; slot < kMostSlots; ++slot) {
    auto found = read_record(result_key(round, slot), cancel, [&](ByteView record) {
      return verify<Result>(record, [&](const std::string& key) { return last.find(key); });
    });
    if (!found) return {std::nullopt, slot};
    std::optional<Signed<Result>>& result = *found;
    if (!result || result->run != last.run || result->round != round) continue;
    // A site that slept through a collection may have closed the round a second time.
    check_kept(last.run, round, cancel);
    if (result->parent != last.id) {
      fail(Code::kCorrupt, "the result of round {} does not follow this site's last", round);
    }
    if (!trusted_.has(result->signer)) {
      fail(Code::kUntrusted,
           "round {} was closed by the key {}, which other sites trust and this one does not; add "
           "it to `trust`",
           round, result->signer);
    }
    return {std::move(result), slot};
  }
  fail(Code::kDenied, "strangers have taken every place for the result of round {} in {}", round,
       describe());
}

bool RunStore::holds(const Signed<Result>& result, const Cancel& cancel) {
  for (unsigned slot = 0; slot < kMostSlots; ++slot) {
    const auto same = read_record(result_key(result.round, slot), cancel, [&](ByteView record) {
      return std::ranges::equal(record, result.record);
    });
    if (!same || *same) return same.has_value();
  }
  return false;
}

void RunStore::offer(const Signed<Result>& result, unsigned slot, const Cancel& cancel) {
  static_cast<void>(store_.create(result_key(result.round, slot), result.record, cancel));
  sent_ += result.record.size();
}

void RunStore::put(const Signed<Anchor>& anchor, uint64_t round, const Cancel& cancel) {
  store_.put(key_in(kAnchorsPrefix, round, anchor.id + ".json"), anchor.record, false, cancel);
}

std::vector<StoredAnchor> RunStore::anchors(const std::string& run, const Cancel& cancel) {
  std::map<std::string, StoredAnchor> known;
  {
    const std::lock_guard lock(mutex_);
    known = known_anchors_;
  }
  std::map<std::string, StoredAnchor> listed;
  for (const StoredObject& object : store_.list(std::string(kAnchorsPrefix), cancel)) {
    if (listed.insert(known.extract(object.key)).inserted) continue;
    const auto found = read_record(object.key, cancel, [&](ByteView record) {
      return verify<Anchor>(record, [&](const std::string& key) { return trusted_.has(key); });
    });
    // It has just been collected, so there are newer ones than were listed.
    if (!found) return anchors(run, cancel);
    if (!*found) continue;
    StoredAnchor anchor{**found, reopen<Result>(view_of((*found)->result))};
    if (object.key == key_in(kAnchorsPrefix, anchor.after.round, anchor.id + ".json")) {
      listed.emplace(object.key, std::move(anchor));
    }
  }
  std::vector<StoredAnchor> found;
  for (const auto& [key, anchor] : listed) {
    if (run.empty() || anchor.after.run == run) found.push_back(anchor);
  }
  const std::lock_guard lock(mutex_);
  known_anchors_ = std::move(listed);
  return found;
}

uint64_t RunStore::oldest_kept_round(const std::string& run, const Cancel& cancel) {
  const std::vector<StoredAnchor> all = anchors(run, cancel);
  return all.size() < 2 ? 0 : all[all.size() - 2].after.round;
}

void RunStore::check_kept(const std::string& run, uint64_t round, const Cancel& cancel) {
  if (round < oldest_kept_round(run, cancel)) {
    fail(Code::kNotFound, "round {} has been collected", round);
  }
}

void RunStore::remove_before(std::string_view prefix, uint64_t round, const Cancel& cancel) {
  std::vector<StoredObject> objects = store_.list(std::string(prefix), cancel);
  std::erase_if(objects, [&](const StoredObject& object) {
    return round_in(prefix, object.key).value_or(round) >= round || object.key == result_key(0, 0);
  });
  parallel_for(objects.size(), access_.transfers,
               [&](unsigned, size_t index) { store_.remove(objects[index].key, cancel); });
}

// The last round's records stay, to show a site that is behind that the run has gone on.
void RunStore::collect_messages(uint64_t closed_round, const Cancel& cancel) {
  remove_before(prefix_of(Shelf::kMoves), closed_round + 1, cancel);
  remove_before(kOpenPrefix, closed_round, cancel);
}

void RunStore::collect_history(const std::string& run, const Cancel& cancel) {
  const uint64_t oldest = oldest_kept_round(run, cancel);
  for (const std::string_view prefix :
       {kAnchorsPrefix, prefix_of(Shelf::kStates), kResultsPrefix, prefix_of(Shelf::kMeans)}) {
    if (oldest != 0) remove_before(prefix, oldest, cancel);
  }
}

}  // namespace pulse::sites
