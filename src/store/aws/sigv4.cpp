#include "store/aws/sigv4.h"

#include <openssl/hmac.h>

#include <array>

#include "base/fail.h"
#include "base/sha256.h"
#include "base/text.h"

namespace pulse::aws {
namespace {

Hash hmac(ByteView key, std::string_view text) {
  Hash digest;
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), view_of(text).data(),
           text.size(), digest.data(), nullptr) == nullptr) {
    fail(Code::kIo, "OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

std::string timestamp(time_t time) {
  std::tm utc{};
  ::gmtime_r(&time, &utc);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y%m%dT%H%M%SZ", &utc)};
}

}  // namespace

std::string encode_query(const Query& query) {
  std::string encoded;
  for (const auto& [name, value] : query) {
    encoded += fmt::format("{}{}={}", encoded.empty() ? "" : "&", percent_encode(name),
                           percent_encode(value));
  }
  return encoded;
}

void sign(HttpRequest& request, const Url& url, const Query& query, const Credentials& credentials,
          const Signing& signing) {
  const std::string stamp = timestamp(signing.time);
  const std::string day = stamp.substr(0, 8);
  const std::string query_text = encode_query(query);
  request.url =
      url.text() + (url.path.empty() ? "/" : "") + (query.empty() ? "" : "?" + query_text);
  if (!credentials.access_token.empty()) {
    request.headers["authorization"] = "Bearer " + credentials.access_token;
    return;
  }
  const std::string version = signing.for_google ? "GOOG4" : "AWS4";
  const std::string terminator = lower_case(version) + "_request";
  const std::string extension = signing.for_google ? "x-goog-" : "x-amz-";
  request.headers["host"] = url.authority();
  request.headers[extension + "date"] = stamp;
  request.headers[extension + "content-sha256"] = signing.body_sha256;
  if (!credentials.session_token.empty()) {
    request.headers[signing.token_header] = credentials.session_token;
  }

  std::string names;
  std::string lines;
  for (const auto& [name, value] : request.headers) {
    names += (names.empty() ? "" : ";") + name;
    lines += fmt::format("{}:{}\n", name, value);
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, url.path.empty() ? "/" : url.path,
                  query_text, lines, names, signing.body_sha256);
  const std::string scope =
      fmt::format("{}/{}/{}/{}", day, signing.region, signing.service, terminator);

  Hash key = hmac(view_of(version + credentials.secret), day);
  key = hmac(hmac(hmac(key, signing.region), signing.service), terminator);
  const Hash signature = hmac(key, fmt::format("{}-HMAC-SHA256\n{}\n{}\n{}", version, stamp, scope,
                                               to_hex(sha256(view_of(canonical)))));
  request.headers["authorization"] =
      fmt::format("{}-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}", version,
                  credentials.key_id, scope, names, to_hex(signature));
}

}  // namespace pulse::aws
