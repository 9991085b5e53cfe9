#include "monitor/follower_report.h"

#include "base/parallel.h"
#include "monitor/metrics.h"
#include "stream/history.h"
#include "stream/times.h"

namespace pulse {
namespace {

constexpr std::string_view kReportKind = "follower";
constexpr std::string_view kReportsPrefix = "followers/";

std::string key_ending(const Stream& stream) {
  return fmt::format("-{:.8}.json", to_hex(sha256(view_of(stream.describe()))));
}

FollowerReport decode_report(ByteView bytes) {
  Metadata notes = decode_notes(kReportKind, bytes);
  const auto time = [&](const char* name) {
    return time_in_note(notes[name]).value_or(UnixTime());
  };
  FollowerReport report{.name = notes["name"],
                        .state = notes["state"],
                        .stream_id = notes["stream"],
                        .channel = notes["channel"],
                        .version = parse_decimal(notes["version"]),
                        .step = parse_decimal(notes["step"]),
                        .time = time("time_ms")};
  if (const auto lag = parse_decimal<int64_t>(notes["lag_ms"]))
    report.lag = std::chrono::milliseconds(*lag);
  if (notes.contains("error_code"))
    report.last_error = {notes["error_code"], notes["error"], time("error_time_ms")};
  return report;
}

// Whether it is still worth listing. A follower that has gone silent is marked as such.
bool is_recent(FollowerReport& report) {
  constexpr Seconds kLongestSilence = 6 * kReportPeriod;
  const Seconds age = age_of(report.time);
  if (report.state == "stopped") return age < std::chrono::hours(1);
  if (report.state != "failed" && age > kLongestSilence) report.state = "silent";
  return age < std::chrono::days(1);
}

}  // namespace

std::string report_key(const std::string& name, const Stream& stream) {
  keys::check_name(name, "a follower");
  return std::string(kReportsPrefix) + name + key_ending(stream);
}

Bytes encode_report(const FollowerReport& report) {
  constexpr size_t kLongestMessage = 2000;
  Metadata notes{{"name", report.name},
                 {"state", report.state},
                 {"stream", report.stream_id},
                 {"channel", valid_utf8(report.channel)},
                 {"time_ms", time_note(report.time)}};
  if (report.version) notes["version"] = std::to_string(*report.version);
  if (report.step) notes["step"] = std::to_string(*report.step);
  if (report.lag)
    notes["lag_ms"] = std::to_string(std::chrono::round<UnixTime::duration>(*report.lag).count());
  if (const auto& error = report.last_error) {
    notes["error_code"] = error->code;
    notes["error"] = valid_utf8(error->message.substr(0, kLongestMessage));
    notes["error_time_ms"] = time_note(error->time);
  }
  return encode_notes(kReportKind, notes);
}

std::vector<FollowerReport> read_reports(const Stream& place, const Stream& stream,
                                         const std::string& stream_id, const Observer& observer,
                                         const Cancel& cancel) {
  const StreamAccess& access = place.access();
  const std::vector<StoredObject> objects = access.store->list(std::string(kReportsPrefix), cancel);
  std::vector<std::optional<FollowerReport>> read(objects.size());
  parallel_for(objects.size(), access.workers(access.transfers), [&](unsigned, size_t item) {
    const std::string& key = objects[item].key;
    try {
      const std::optional<Bytes> bytes = access.store->get(key, {kMaxRecordBytes, true}, cancel);
      if (!bytes) return;
      FollowerReport report = decode_report(*bytes);
      if (report.stream_id.empty() || report.stream_id == stream_id ||
          key.ends_with(key_ending(stream)))
        read[item] = std::move(report);
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      observer.warn(fmt::format("the report {} is left out: {}", key, error.what()));
    }
  });
  // A follower that was given another address of the stream has left an older report behind.
  std::map<std::string, FollowerReport> by_name;
  for (std::optional<FollowerReport>& report : read) {
    if (!report) continue;
    const auto other = by_name.find(report->name);
    if (is_recent(*report) && (other == by_name.end() || other->second.time < report->time))
      by_name[report->name] = *report;
  }
  std::vector<FollowerReport> reports;
  for (auto& entry : by_name) reports.push_back(std::move(entry.second));
  return reports;
}

}  // namespace pulse
