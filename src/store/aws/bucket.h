#pragma once

#include "store/aws/profile.h"

namespace pulse::aws {

// The Hub's gateway speaks S3. Google's XML API is S3 with other names for some headers.
enum class Service : uint8_t { kS3, kHub, kGoogle };

// For a location that starts with s3://, hf:// or gs://.
Service service_of(std::string_view location);

// Where a stream's bucket is, and how it is addressed.
struct Bucket {
  std::string name;
  std::string prefix;           // Empty, or ends in '/'.
  std::optional<Url> endpoint;  // Empty for Amazon's own.
  std::string region;           // As configured. The server may name another.
  bool virtual_host = false;    // The name goes in front of the host, not in the path.
  std::string zone;             // Of a directory bucket (S3 Express One Zone). Else empty.
  Service service = Service::kS3;
  std::string owner;  // The user or organisation, on the Hub. Else empty.

  // Only S3 uses `profile`. Throws kInvalidArgument.
  static Bucket locate(const std::string& location, const Environment& environment,
                       const Profile& profile);

  [[nodiscard]] bool is_directory() const { return !zone.empty(); }
  // The address of `key` under the prefix, or with an empty key of the bucket itself.
  [[nodiscard]] Url url(const std::string& key, const std::string& in_region) const;
  [[nodiscard]] std::string describe(const std::string& key = "") const;
};

}  // namespace pulse::aws
