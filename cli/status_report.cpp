#include "status_report.h"

#include "reports.h"
#include "stream/times.h"
#include "text.h"

namespace pulse::cli {
namespace {

using Cells = std::vector<std::string>;

// Pads each column to its widest cell.
std::vector<std::string> aligned_rows(const std::vector<Cells>& rows) {
  std::vector<std::string> lines(rows.size());
  for (size_t column = 0; column < rows[0].size(); ++column) {
    size_t width = 0;
    for (const Cells& row : rows) width = std::max(width, row[column].size());
    for (size_t row = 0; row < rows.size(); ++row)
      lines[row] += fmt::format("{:{}}", rows[row][column], width + 2);
  }
  return lines;
}

std::string ago_text(Seconds age) { return time_text(std::max(age, Seconds(0))) + " ago"; }

std::string number_or_dash(std::optional<uint64_t> number) {
  return number ? std::to_string(*number) : "-";
}

Json unix_seconds(UnixTime time) { return Seconds(time.time_since_epoch()).count(); }

Json follower_json(const FollowerReport& follower) {
  Json error;
  if (const auto& last = follower.last_error)
    error = {{"code", last->code}, {"message", last->message}, {"time", unix_seconds(last->time)}};
  return {{"name", follower.name},
          {"state", follower.state},
          {"channel", null_if_empty(follower.channel)},
          {"version", follower.version},
          {"step", follower.step},
          {"lag_versions", follower.behind},
          {"lag_seconds", follower.lag},
          {"last_error", error},
          {"time", unix_seconds(follower.time)}};
}

std::string writer_text(const StreamStatus& status) {
  switch (status.writer) {
    case StreamStatus::Writer::kTrainer:
      return "a trainer holds it";
    case StreamStatus::Writer::kUnknown:
      return "a trainer took it, and has neither closed it nor renewed its lease";
    case StreamStatus::Writer::kCopier:
      return fmt::format("it is a replica, and its copier last saw version {} at the source",
                         number_or_dash(status.source_version));
    case StreamStatus::Writer::kNone:
      break;
  }
  return status.is_replica ? "it is a replica, and nothing is copying to it"
                           : "no trainer holds it";
}

std::vector<std::string> followers_table(const std::vector<FollowerReport>& followers) {
  std::vector<Cells> rows{
      {"FOLLOWER", "STATE", "FOLLOWS", "VERSION", "BEHIND", "LAG", "REPORTED", "LAST ERROR"}};
  for (const FollowerReport& follower : followers) {
    const auto& error = follower.last_error;
    rows.push_back({follower.name, follower.state,
                    follower.channel.empty() ? "newest" : "pin " + follower.channel,
                    number_or_dash(follower.version), number_or_dash(follower.behind),
                    follower.lag ? time_text(*follower.lag) : "-", ago_text(age_of(follower.time)),
                    error ? ago_text(age_of(error->time)) + ": " + error->message : "-"});
  }
  return aligned_rows(rows);
}

}  // namespace

Json json_of(const LocatedStatus& stream) {
  const StreamStatus& status = stream.status;
  const auto& storage = status.storage;
  Json followers = Json::array();
  for (const FollowerReport& follower : status.followers)
    followers.push_back(follower_json(follower));
  return {{"location", stream.location},
          {"newest", json_of(status.newest)},
          {"age_seconds", status.age},
          {"interval_seconds", status.interval},
          {"patch_bytes", status.patch_bytes},
          {"share_changed", status.share_changed},
          {"anchor_version", status.anchor_version},
          {"anchor_bytes", status.anchor_bytes},
          {"anchors", storage ? Json(storage->anchors) : Json()},
          {"stored_bytes", storage ? Json(storage->bytes) : Json()},
          {"stored_objects", storage ? Json(storage->objects) : Json()},
          {"oldest_kept", status.oldest_kept},
          {"pins", status.pins},
          {"writer", writer_name(status.writer)},
          {"is_replica", status.is_replica},
          {"source_version", status.source_version},
          {"followers", followers}};
}

std::vector<std::string> status_lines(const LocatedStatus& stream) {
  const StreamStatus& status = stream.status;
  const VersionInfo& newest = status.newest;
  const auto& storage = status.storage;
  std::vector<Cells> rows{{"stream", fmt::format("{}, id {}", stream.location, newest.stream_id)},
                          {"newest", fmt::format("version {} (step {}), {}", newest.version,
                                                 newest.step, ago_text(status.age))}};
  if (newest.non_finite && newest.non_finite->has_diverged())
    rows.back()[1] +=
        fmt::format(", with {} NaN or infinite", count_text(newest.non_finite->held, "weight"));
  if (newest.reverts_to)
    rows.back()[1] += fmt::format(", a revert to version {}", *newest.reverts_to);
  if (!newest.base.empty()) rows.push_back({"base", newest.base});
  if (status.interval) rows.push_back({"rate", "a version every " + time_text(*status.interval)});
  rows.push_back({"size", status.patch_bytes ? fmt::format("{} changed at each version: {}",
                                                           percent_text(*status.share_changed),
                                                           saving_text(*status.patch_bytes,
                                                                       newest.counts.dense_bytes))
                                             : size_text(newest.counts.dense_bytes) + " dense"});
  rows.push_back({"anchor", fmt::format("version {}, {}", status.anchor_version,
                                        size_text(status.anchor_bytes))});
  const std::string kept = status.oldest_kept == 0
                               ? "every version is kept"
                               : fmt::format("versions from {} on are kept", status.oldest_kept);
  rows.push_back({"storage", storage
                                 ? fmt::format("{} in {}, with {}; {}", size_text(storage->bytes),
                                               count_text(storage->objects, "object"),
                                               count_text(storage->anchors, "anchor"), kept)
                                 : kept});
  Cells pins;
  for (const auto& [name, version] : status.pins)
    pins.push_back(fmt::format("{} at {}", name, version));
  if (!pins.empty()) rows.push_back({"pins", joined(pins)});
  rows.push_back({"writer", writer_text(status)});

  std::vector<std::string> lines = aligned_rows(rows);
  if (status.followers.empty()) return lines;
  lines.emplace_back();
  std::ranges::move(followers_table(status.followers), std::back_inserter(lines));
  return lines;
}

std::vector<std::string> streams_table(const std::vector<LocatedStatus>& streams) {
  std::vector<Cells> rows{
      {"STREAM", "VERSION", "STEP", "AGE", "EVERY", "PATCH", "STORED", "WRITER", "FOLLOWERS"}};
  for (const auto& [location, name, status] : streams) {
    rows.push_back({name, std::to_string(status.newest.version), std::to_string(status.newest.step),
                    time_text(status.age), status.interval ? time_text(*status.interval) : "-",
                    status.patch_bytes ? size_text(*status.patch_bytes) : "-",
                    status.storage ? size_text(status.storage->bytes) : "-",
                    std::string(writer_name(status.writer)),
                    std::to_string(status.followers.size())});
  }
  return aligned_rows(rows);
}

}  // namespace pulse::cli
