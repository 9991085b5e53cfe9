#include "store/http/url.h"

#include <curl/curl.h>

#include <memory>

#include "base/fail.h"
#include "base/text.h"

namespace pulse {
namespace {

using CurlText = std::unique_ptr<char, void (*)(void*)>;

std::string part_of(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, flags) != CURLUE_OK) return "";
  return CurlText(text, curl_free).get();
}

}  // namespace

Url Url::parse(const std::string& text, std::string_view subject) {
  const std::string lower = lower_case(text);
  if (!lower.starts_with("http://") && !lower.starts_with("https://")) {
    fail(Code::kInvalidArgument, "{} must start with https:// or http://", subject);
  }
  const std::unique_ptr<CURLU, void (*)(CURLU*)> handle(curl_url(), curl_url_cleanup);
  const CURLUcode result =
      curl_url_set(handle.get(), CURLUPART_URL, text.c_str(), CURLU_ALLOW_SPACE);
  if (result != CURLUE_OK) {
    fail(Code::kInvalidArgument, "{} is not a valid URL: {}", subject, curl_url_strerror(result));
  }
  for (const CURLUPart part :
       {CURLUPART_USER, CURLUPART_PASSWORD, CURLUPART_QUERY, CURLUPART_FRAGMENT}) {
    if (!part_of(handle.get(), part).empty()) {
      fail(Code::kInvalidArgument, "{} must have no user name, password, '?' or '#'", subject);
    }
  }
  Url url{lower_case(part_of(handle.get(), CURLUPART_SCHEME)),
          lower_case(part_of(handle.get(), CURLUPART_HOST)),
          part_of(handle.get(), CURLUPART_PORT, CURLU_NO_DEFAULT_PORT),
          // Decoding first makes "my run" and "my%20run" one address.
          percent_encode(percent_decode(part_of(handle.get(), CURLUPART_PATH)), "/")};
  while (url.path.ends_with('/')) url.path.pop_back();
  return url;
}

std::string origin_of(const std::string& address) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> handle(curl_url(), curl_url_cleanup);
  if (curl_url_set(handle.get(), CURLUPART_URL, address.c_str(), 0) != CURLUE_OK) return "";
  return lower_case(fmt::format("{}://{}:{}", part_of(handle.get(), CURLUPART_SCHEME),
                                part_of(handle.get(), CURLUPART_HOST),
                                part_of(handle.get(), CURLUPART_PORT, CURLU_DEFAULT_PORT)));
}

void check_redirect(const std::string& from, const std::string& to) {
  if (lower_case(from).starts_with("https:") && !lower_case(to).starts_with("https://")) {
    fail(Code::kDenied, "the server redirects from https:// to an address that is not");
  }
}

std::string percent_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (;;) {
    const std::string part(text.substr(0, text.find_first_of(kept)));
    const CurlText escaped(curl_easy_escape(nullptr, part.c_str(), static_cast<int>(part.size())),
                           curl_free);
    if (!escaped) throw std::bad_alloc();
    encoded += escaped.get();
    if (part.size() == text.size()) return encoded;
    encoded += text[part.size()];
    text.remove_prefix(part.size() + 1);
  }
}

std::string percent_decode(const std::string& text) {
  int size = 0;
  const CurlText decoded(
      curl_easy_unescape(nullptr, text.c_str(), static_cast<int>(text.size()), &size), curl_free);
  if (!decoded) throw std::bad_alloc();
  return {decoded.get(), static_cast<size_t>(size)};
}

}  // namespace pulse
