#include "publish/lease.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "base/file.h"
#include "base/sha256.h"
#include "stream/history.h"

namespace pulse {
namespace {

constexpr std::string_view kLeaseKind = "lease";

// Identifies this boot and this namespace of process ids. It is a hash, since a stream may be
// public. Empty if /proc does not say.
const std::string& machine_id() {
  static const std::string id = [] {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    std::error_code error;
    const fs::path processes = fs::read_symlink("/proc/self/ns/pid", error);
    utsname system{};
    if (boot.empty() || error || ::uname(&system) != 0) return std::string();
    return to_hex(sha256(view_of(boot + processes.string() + system.nodename)));
  }();
  return id;
}

bool has_exited(const std::string& machine, uint64_t process) {
  return !machine.empty() && machine == machine_id() &&
         ::kill(static_cast<pid_t>(process), 0) != 0 && errno == ESRCH;
}

}  // namespace

std::optional<Lease::Record> Lease::read(Store& store, const Cancel& cancel) {
  constexpr uint64_t kMostSeconds = 600;
  try {
    const std::optional<Bytes> bytes = store.get(keys::kLease, {kMaxRecordBytes, true}, cancel);
    if (!bytes) return Record{};
    Metadata notes = decode_notes(kLeaseKind, *bytes);
    const auto number = [&](const char* name) {
      return std::strtoull(notes[name].c_str(), nullptr, 10);
    };
    return Record{notes["writer"],
                  notes["holder"],
                  notes["machine"],
                  number("process"),
                  number("renewals"),
                  std::min<uint64_t>(number("seconds"), kMostSeconds),
                  std::min<uint64_t>(number("time_ms"), INT64_MAX / 2)};
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return std::nullopt;
  }
}

std::optional<Lease::Sighting> Lease::look(Store& store, const Cancel& cancel) {
  const std::optional<Record> record = read(store, cancel);
  if (!record) return std::nullopt;
  Sighting seen{record->seconds != 0 && !has_exited(record->machine, record->process)};
  if (record->time_ms != 0) seen.renewed = UnixTime(std::chrono::milliseconds(record->time_ms));
  return seen;
}

void Lease::write(Store& store, const Cancel& cancel) const {
  const Metadata notes{{"writer", own_.writer},
                       {"holder", own_.holder},
                       {"machine", own_.machine},
                       {"process", std::to_string(own_.process)},
                       {"renewals", std::to_string(own_.renewals)},
                       {"seconds", std::to_string(own_.seconds)},
                       {"time_ms", std::to_string(unix_now().time_since_epoch().count())}};
  store.put(keys::kLease, encode_notes(kLeaseKind, notes), false, cancel);
}

void Lease::wait_for_expiry(const Cancel& cancel) {
  std::optional<Record> first;
  uint64_t failures = retrying_.failures();
  bool has_warned = false;
  // `watched` adds up only the pauses between reads. An outage resets it, since the holder could
  // not renew during the outage either.
  for (Seconds watched{0};;) {
    const std::optional<Record> now = read(retrying_, cancel);
    if (retrying_.failures() != failures) watched = Seconds(0);
    failures = retrying_.failures();
    if (now && now->seconds == 0) return;
    if (!first) first = now;
    if (now && now->holder != own_.holder && now != first) {
      fail(Code::kFenced,
           "another trainer is running on the stream at {} (writer {}, process {}); stop it, "
           "publish to another stream, or replace it with takeover",
           retrying_.describe(), quote(now->writer), now->process);
    }
    const Seconds duration = first ? Seconds(first->seconds) : kDuration;
    if (watched >= duration || (now && has_exited(now->machine, now->process))) break;
    if (!std::exchange(has_warned, true)) {
      observer_.warn(fmt::format(
          "waiting up to {:.0f} s to see whether the stream's last trainer is still running",
          duration.count()));
    }
    // A running holder renews within one period, so after that the reads can be further apart.
    const Seconds pause(watched <= kRenewalPeriod ? 1 : 4);
    access_.timer->sleep(pause, cancel);
    watched += pause;
  }
  if (first) expired_writer_ = first->writer;
}

void Lease::renew(const Cancel& cancel) {
  constexpr unsigned kSightingsOfStoppedRival = 3;
  const bool has_committed = committed_.exchange(false);
  const std::optional<Record> stored = read(*access_.store, cancel);
  // The stream was deleted, and a write would bring it back.
  if (stored == Record{} && !has_committed) return;
  if (stored && stored->seconds != 0 && stored->holder != own_.holder) {
    // Another writer's record is there. If that writer has taken over, its record must stay, and
    // this one will stop at its next commit. Overwrite it only if this writer has committed since
    // first seeing it, or if it is no longer renewed.
    const bool has_lost = rival_ && has_committed;
    rival_sightings_ = std::exchange(rival_, stored) == stored ? rival_sightings_ + 1 : 1;
    if (!has_lost && rival_sightings_ < kSightingsOfStoppedRival) return;
  }
  ++own_.renewals;
  write(*access_.store, cancel);
  rival_.reset();
}

void Lease::acquire(const std::string& writer, bool by_force, const Cancel& cancel) {
  constexpr size_t kHolderBytes = 8;
  if (renewal_) return;
  expired_writer_.clear();
  if (!by_force) wait_for_expiry(cancel);
  own_ = {writer,
          random_hex(kHolderBytes),
          machine_id(),
          static_cast<uint64_t>(::getpid()),
          0,
          static_cast<uint64_t>(kDuration.count())};
  write(retrying_, cancel);
  renewal_ = access_.timer->repeat(kRenewalPeriod, [this](const Cancel& stop) {
    try {
      renew(stop.child(2 * kRenewalPeriod));
    } catch (const std::exception&) {
      // The next renewal tries again, and the uploads report the outage.
    }
  });
}

void Lease::stop_with(const std::function<void()>& last_change, Seconds timeout) {
  if (!renewal_) return;
  renewal_.reset();
  try {
    const Cancel soon = Cancel().child(timeout);
    const std::optional<Record> stored = read(*access_.store, soon);
    if (!stored || stored->holder != own_.holder) return;
    last_change();
    write(*access_.store, soon);
  } catch (const Error&) {
    // The lease then expires by itself.
  }
}

void Lease::release(Seconds timeout) {
  stop_with([&] { own_.seconds = 0; }, timeout);
}

void Lease::abandon() {
  stop_with([&] { own_.machine.clear(); }, kRenewalPeriod);
}

}  // namespace pulse
