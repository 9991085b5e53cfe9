#pragma once

#include <CLI/CLI.hpp>

#include "pulse/subscriber.h"

// The arguments that several commands take, and checks of their values. A function that checks or
// parses a value throws CLI::ValidationError, to which CLI11 adds the argument's name.
namespace pulse::cli {

// For a mistake that CLI11 cannot see. Throws kInvalidArgument.
[[noreturn]] void wrong_usage(const std::string& message);

uint64_t parse_whole_number(const std::string& text, uint64_t least = 0,
                            uint64_t most = UINT64_MAX);
// Give it to Option::transform. CLI11 alone would read "010" as octal.
CLI::Validator whole_number(uint64_t least = 0, uint64_t most = UINT64_MAX);
CLI::Validator codec_names();
Seconds parse_seconds(const std::string& text);

void add_codec_option(CLI::App& app, Codec& codec);
void add_sha256_flag(CLI::App& app, bool& sha256);
void add_retention_options(CLI::App& app, GcOptions& overrides);
// --follow and --poll.
void add_follow_options(CLI::App& app, bool& following, Seconds& poll, const char* help);
// --report-to, --name and --metrics.
void add_reporting_options(CLI::App& app, Reporting& reporting);
void add_metrics_option(CLI::App& app, std::string& target);

// Command::run gets the value in its RunOptions.
void add_threads_option(CLI::App& app);
// 0 if it was not given.
unsigned threads_given(const CLI::App& app);

class StreamArguments {
 public:
  static constexpr const char* kReadable =
      "A folder, s3://, gs://, hf://buckets/ or, to read, https://";
  static constexpr const char* kWritable =
      "A folder, s3://bucket/prefix, gs://... or hf://buckets/...";

  void add_location(CLI::App& app, const char* help, const char* name = "STREAM");
  void add_fallbacks(CLI::App& app);
  void add_transfers(CLI::App& app);

  [[nodiscard]] const std::string& location() const { return location_; }
  [[nodiscard]] unsigned transfers() const { return transfers_; }
  // The observer hears of each switch to or from a fallback.
  [[nodiscard]] Stream open(const Observer& observer = {}) const;

 private:
  std::string location_;
  std::vector<std::string> fallbacks_;
  unsigned transfers_ = 8;
};

// --trust and --stream-id.
class TrustArguments {
 public:
  void add_to(CLI::App& app);

  [[nodiscard]] bool given() const { return !key_files_.empty() || !stream_id_.empty(); }
  [[nodiscard]] Trust load() const;

 private:
  std::vector<std::filesystem::path> key_files_;
  std::string stream_id_;
};

// --key.
class KeyArgument {
 public:
  void add_to(CLI::App& app);
  [[nodiscard]] std::optional<SigningKey> load() const;

 private:
  std::filesystem::path file_;
};

}  // namespace pulse::cli
