#pragma once

#include <ctime>

#include "store/http/client.h"
#include "store/http/url.h"

namespace pulse::aws {

struct Credentials {
  std::string key_id;
  std::string secret;
  std::string session_token;
  std::optional<time_t> expires;
  std::string access_token;  // Google's OAuth token, which takes the place of all the rest.

  bool operator==(const Credentials&) const = default;
};

using Query = std::map<std::string, std::string>;

// "a=1&b=2", escaped and ordered as a signature needs.
std::string encode_query(const Query& query);

struct Signing {
  std::string service;
  std::string region;
  std::string body_sha256;  // In hex.
  time_t time = 0;
  std::string token_header = "x-amz-security-token";
  // Google's spelling. It refuses a request that has both its own headers and Amazon's.
  bool for_google = false;
};

// Points `request` at `url` and `query`, and signs it and all its headers (Signature Version 4).
// An access token is sent in place of a signature.
void sign(HttpRequest& request, const Url& url, const Query& query, const Credentials& credentials,
          const Signing& signing);

}  // namespace pulse::aws
