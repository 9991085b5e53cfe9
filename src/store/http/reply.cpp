#include "store/http/reply.h"

#include <algorithm>
#include <array>
#include <pugixml.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "store/http/retry.h"

namespace pulse {
namespace {

bool is_transient(int status, std::string_view code) {
  // These come with a status of 400 or 403. They are those that botocore retries, and the last
  // three, which mean that an upload was damaged on its way.
  constexpr auto kTransientCodes =
      std::to_array<std::string_view>({"BandwidthLimitExceeded",
                                       "EC2ThrottledException",
                                       "IDPCommunicationError",
                                       "LimitExceededException",
                                       "PriorRequestNotComplete",
                                       "ProvisionedThroughputExceededException",
                                       "RequestLimitExceeded",
                                       "RequestThrottled",
                                       "RequestThrottledException",
                                       "RequestTimeout",
                                       "RequestTimeoutException",
                                       "SlowDown",
                                       "ThrottledException",
                                       "Throttling",
                                       "ThrottlingException",
                                       "TooManyRequestsException",
                                       "TransactionInProgressException",
                                       "IncompleteBody",
                                       "BadDigest",
                                       "XAmzContentSHA256Mismatch"});
  if (code.starts_with("KMS.")) code.remove_prefix(4);  // S3's prefix for errors from KMS.
  if (std::find(kTransientCodes.begin(), kTransientCodes.end(), code) != kTransientCodes.end())
    return true;
  return status < 300 || status == 408 || status == 409 || status == 429 || status == 499 ||
         (status >= 500 && status != 501);
}

}  // namespace

bool ServiceError::mentions(std::string_view words) const {
  return lower_case(message).find(words) != std::string::npos;
}

ServiceError service_error(const HttpResponse& response) {
  pugi::xml_document document;
  if (response.status < 300 || !document.load_buffer(response.body.data(), response.body.size())) {
    return {};
  }
  pugi::xml_node error = document.child("Error");
  if (error.empty()) error = document.child("ErrorResponse").child("Error");
  // Google gives the cause in Details.
  const std::string_view details = error.child_value("Details");
  return {error.child_value("Code"),
          details.empty() ? error.child_value("Message") : std::string(details),
          error.child_value("Region")};
}

void fail_reply(const HttpResponse& response, const ServiceError& error) {
  std::string message = fmt::format("the server answered {}", response.status);
  if (!error.code.empty()) message += " " + quote(error.code + ": " + error.message);
  if (!is_transient(response.status, error.code)) throw Error(Code::kDenied, message);
  throw Throttled(message, Seconds(parse_decimal(response.header("retry-after")).value_or(0)));
}

bool reports_missing_keys(const HttpResponse& response) {
  return response.header("server").starts_with("MinIO");
}

void check_is_object(const HttpResponse& response) {
  const std::string type = lower_case(response.header("content-type"));
  const bool markup = type.starts_with("text/html") || type.find("xml") != std::string::npos;
  if (markup && trimmed(text_of(response.body)).starts_with('<')) {
    fail(Code::kUnavailable,
         "the server answered {} with a web page, as a proxy or a login portal does",
         response.status);
  }
  if (response.header("content-length").empty() && response.header("transfer-encoding").empty()) {
    fail(Code::kUnavailable, "the reply states no length, so it may have been cut short");
  }
}

Bytes take_object(HttpResponse& response, uint64_t max_bytes) {
  check_is_object(response);
  if (response.too_long || response.body.size() > max_bytes) {
    fail(Code::kCorrupt, "the object is over the limit of {} bytes", max_bytes);
  }
  return std::move(response.body);
}

std::optional<uint64_t> size_from_first_byte(const HttpResponse& response) {
  if (response.status == 416) return 0;  // Only an empty object has no first byte.
  if (response.status != 200 && response.status != 206) return std::nullopt;
  check_is_object(response);
  if (response.status == 200 && !response.too_long) return response.body.size();
  const std::string range = response.header("content-range");
  const std::optional<uint64_t> size =
      parse_decimal(response.status == 206 ? range.substr(range.rfind('/') + 1)
                                           : response.header("content-length"));
  if (!size) fail(Code::kUnavailable, "the reply does not state the object's size");
  return size;
}

}  // namespace pulse
