#pragma once

#include <optional>

#include "store/environment.h"
#include "store/http/url.h"

namespace pulse::aws {

// One profile's settings from the shared config and credentials files.
struct Profile {
  std::string name;
  // A nested setting is named like "s3.addressing_style", and one from the profile's `services`
  // section like "services.s3.endpoint_url".
  std::map<std::string, std::string, std::less<>> settings;
  bool has_keys_in_credentials_file = false;

  // Reads the files now. Throws kInvalidArgument if one is malformed. Empty if they lack the
  // profile, unless it is "default".
  static std::optional<Profile> find(const Environment& environment, const std::string& name);
  // The same, but a profile that is lacking throws too.
  static Profile load(const Environment& environment, const std::string& name);
  // The one that AWS_PROFILE names.
  static Profile selected(const Environment& environment);

  // Empty if unset.
  [[nodiscard]] std::string get(std::string_view setting) const;
};

bool is_region(std::string_view text);
std::string configured_region(const Environment& environment, const Profile& profile);
// The endpoint that the user has set for `service`, which is "s3" or "sts".
std::optional<Url> configured_endpoint(const Environment& environment, const Profile& profile,
                                       std::string_view service);
Url amazon_endpoint(std::string_view service, std::string_view region);

}  // namespace pulse::aws
