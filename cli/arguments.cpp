#include "arguments.h"

#include <fmt/core.h>

#include "analysis/analysis.h"
#include "base/text.h"

namespace pulse::cli {

void wrong_usage(const std::string& message) { throw Error(Code::kInvalidArgument, message); }

uint64_t parse_whole_number(const std::string& text, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> number = parse_decimal(text);
  if (number && *number >= least && *number <= most) return *number;
  const std::string range = most == UINT64_MAX ? fmt::format("of {} or more", least)
                                               : fmt::format("from {} to {}", least, most);
  throw CLI::ValidationError(fmt::format("expected a whole number {}, got '{}'", range, text));
}

CLI::Validator whole_number(uint64_t least, uint64_t most) {
  const auto normalise = [least, most](std::string& text) {
    text = std::to_string(parse_whole_number(text, least, most));
    return std::string();
  };
  return {normalise, ""};
}

CLI::Validator codec_names() {
  std::vector<std::string> names;
  for (const Codec codec : kAllCodecs) names.emplace_back(codec_name(codec));
  return CLI::IsMember(names);
}

Seconds parse_seconds(const std::string& text) {
  constexpr double kLeast = 0.001;
  constexpr double kMost = 1e6;
  const std::optional<double> seconds = parse_decimal<double>(text);
  if (seconds && *seconds >= kLeast && *seconds <= kMost) return Seconds(*seconds);
  throw CLI::ValidationError(
      fmt::format("expected seconds from {} to {}, got '{}'", kLeast, kMost, text));
}

void add_codec_option(CLI::App& app, Codec& codec) {
  app.add_option("--codec", "context (default, smallest), values, values-lz4 or dense")
      ->type_name("NAME")
      ->check(codec_names())
      ->each([&codec](const std::string& name) { codec = parse_codec(name).value(); });
}

void add_sha256_flag(CLI::App& app, bool& sha256) {
  app.add_flag("--sha256", sha256, "Also store the SHA-256 of all weights, which readers check");
}

void add_retention_options(CLI::App& app, GcOptions& overrides) {
  app.add_option("--keep-versions", "Keep this many of the newest versions restorable")
      ->type_name("N|all")
      ->each([&overrides](const std::string& text) {
        overrides.keep_all_versions = text == "all";
        if (text != "all") overrides.keep_versions = parse_whole_number(text, 1);
      });
  app.add_option("--keep-anchors", overrides.keep_anchors, "Keep this many of the newest anchors")
      ->type_name("N")
      ->transform(whole_number(1));
}

void add_follow_options(CLI::App& app, bool& following, Seconds& poll, const char* help) {
  app.add_flag("--follow", following, help);
  app.add_option("--poll", "With --follow: the pause between checks (default 0.25)")
      ->type_name("SECONDS")
      ->needs("--follow")
      ->each([&poll](const std::string& text) { poll = parse_seconds(text); });
}

void add_reporting_options(CLI::App& app, Reporting& reporting) {
  app.add_option("--report-to", reporting.place,
                 "Report to `pulse status` in this folder or bucket")
      ->type_name("PLACE");
  app.add_option("--name", reporting.name,
                 "The name in reports and metrics (default: from the host's)")
      ->type_name("NAME");
  add_metrics_option(app, reporting.metrics);
}

void add_metrics_option(CLI::App& app, std::string& target) {
  app.add_option("--metrics", target, "Export Prometheus metrics on HOST:PORT, or to FILE.prom")
      ->type_name("TARGET");
}

void add_threads_option(CLI::App& app) {
  app.add_option("--threads", "Threads to use (default: one for each core, up to 16)")
      ->type_name("N")
      ->transform(whole_number(0, 1024));
}

unsigned threads_given(const CLI::App& app) {
  const CLI::Option* option = app.get_option_no_throw("--threads");
  return option == nullptr || option->empty() ? 0 : option->as<unsigned>();
}

void StreamArguments::add_location(CLI::App& app, const char* help, const char* name) {
  app.add_option(name, location_, help)->required();
}

void StreamArguments::add_fallbacks(CLI::App& app) {
  app.add_option("--fallback", fallbacks_,
                 "Another replica, to read if the first fails; repeatable")
      ->type_name("STREAM")
      ->allow_extra_args(false);
}

Stream StreamArguments::open(const Observer& observer) const {
  std::vector<Stream> places{Stream(location_, transfers_)};
  for (const std::string& location : fallbacks_) places.emplace_back(location, transfers_);
  return Stream::of_replicas(places, observer);
}

void StreamArguments::add_transfers(CLI::App& app) {
  app.add_option("--transfers", transfers_, "Objects to upload or download at once (default 8)")
      ->type_name("N")
      ->transform(whole_number(1, 256));
}

void TrustArguments::add_to(CLI::App& app) {
  app.add_option("--trust", key_files_, "Accept only what these public keys signed; repeatable")
      ->type_name("FILE")
      ->allow_extra_args(false);
  app.add_option("--stream-id", stream_id_, "Accept only the stream with this id")->type_name("ID");
}

Trust TrustArguments::load() const {
  Trust trust{.stream_id = stream_id_};
  for (const std::filesystem::path& file : key_files_) {
    for (const PublicKey& key : PublicKey::load(file)) trust.keys.push_back(key);
  }
  return trust;
}

void KeyArgument::add_to(CLI::App& app) {
  app.add_option("--key", file_, "Sign with this private key")->type_name("FILE");
}

std::optional<SigningKey> KeyArgument::load() const {
  return file_.empty() ? std::nullopt : std::optional(SigningKey::load(file_));
}

}  // namespace pulse::cli
