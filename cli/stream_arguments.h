#pragma once

#include "parameters.h"
#include "pulse/stream.h"

// Arguments that several stream commands take.
namespace pulse::cli {

class StreamArguments {
 public:
  Parameter location(const char* name = "STREAM",
                     const char* help = "A folder, s3://bucket/prefix or, to read, https://...");
  Parameter transfers();

  [[nodiscard]] const std::string& given() const { return location_; }
  [[nodiscard]] Stream open() const { return Stream(location_, transfers_); }

 private:
  std::string location_;
  unsigned transfers_ = 8;
};

class TrustArguments {
 public:
  Parameter keys();
  Parameter stream_id();

  [[nodiscard]] bool given() const { return !key_files_.empty() || !stream_id_.empty(); }
  [[nodiscard]] Trust load() const;

 private:
  std::vector<std::filesystem::path> key_files_;
  std::string stream_id_;
};

class KeyArgument {
 public:
  Parameter key();
  [[nodiscard]] std::optional<SigningKey> load() const;

 private:
  std::filesystem::path file_;
};

Parameter keep_versions_option(GcOptions& overrides);
Parameter keep_anchors_option(GcOptions& overrides);

}  // namespace pulse::cli
