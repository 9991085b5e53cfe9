#include "store/http/url.h"

#include <curl/curl.h>

#include <memory>

#include "base/bytes.h"
#include "base/fail.h"
#include "store/text.h"

namespace pulse {
namespace {

std::string part_of(CURLU* url, CURLUPart part, unsigned flags = 0) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, flags) != CURLUE_OK) return "";
  const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
  return text;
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

std::string percent_encode(std::string_view text, std::string_view kept) {
  constexpr std::string_view kUnreserved =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~";
  std::string encoded;
  for (const char letter : text) {
    if (kUnreserved.find(letter) != std::string_view::npos ||
        kept.find(letter) != std::string_view::npos) {
      encoded += letter;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<uint8_t>(letter));
    }
  }
  return encoded;
}

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool escape = text[at] == '%' && at + 2 < text.size();
    if (const auto byte = escape ? from_hex(lower_case(text.substr(at + 1, 2))) : std::nullopt) {
      decoded += text_of(*byte);
      at += 2;
    } else {
      decoded += text[at];
    }
  }
  return decoded;
}

}  // namespace pulse
