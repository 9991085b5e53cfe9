#include "store/aws/s3_client.h"

#include <cmath>

#include "base/fail.h"
#include "base/sha256.h"
#include "store/text.h"

namespace pulse::aws {
namespace {

constexpr Seconds kAllowedSkew{15 * 60};

bool refuses_credentials(const S3Reply& reply) {
  const std::string& code = reply.error.code;
  return reply.response.status == 401 || code == "ExpiredToken" || code == "InvalidToken" ||
         code == "InvalidTokenId" || code == "TokenRefreshRequired" ||
         code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch";
}

// The region in which a refusal says that the bucket is. Empty if it names none.
std::string named_region(const S3Reply& reply) {
  const int status = reply.response.status;
  if (status != 301 && status != 307 && status != 400) return "";
  std::string region = reply.response.header("x-amz-bucket-region");
  if (region.empty()) region = reply.error.region;
  return is_region(region) ? region : "";
}

void check_clock(const S3Reply& reply) {
  const Seconds lead = reply.response.clock_lead().value_or(Seconds(0));
  const bool skewed = std::chrono::abs(lead) > kAllowedSkew;
  if (reply.error.code != "RequestTimeTooSkewed" && (reply.response.status != 403 || !skewed))
    return;
  const std::string gap = skewed ? fmt::format("{:.0f} s {}", std::abs(lead.count()),
                                               lead.count() > 0 ? "ahead of" : "behind")
                                 : "too far from";
  fail(Code::kDenied, "clock skew: this machine's clock is {} the server's; set it with NTP", gap);
}

}  // namespace

S3Client::S3Client(Bucket bucket, const Environment& environment, HttpSettings settings)
    : bucket_(std::move(bucket)), http_(std::move(settings)), credentials_(environment, http_) {}

S3Reply S3Client::send(const S3Call& call, const Cancel& cancel) {
  bool moved = false;
  bool renewed = false;
  for (;;) {
    const Credentials credentials = credentials_.get(cancel);
    const std::string region = current_region();
    S3Reply reply = send_as(call, credentials, region, cancel);
    const std::string other_region = named_region(reply);
    if (!other_region.empty() && other_region != region && !std::exchange(moved, true)) {
      move_to(other_region);
      continue;
    }
    if (refuses_credentials(reply) && !std::exchange(renewed, true) &&
        credentials_.replace(credentials, cancel)) {
      continue;
    }
    check_reachable(reply, region);
    return reply;
  }
}

HttpResponse S3Client::get_unsigned(const std::string& key, const Cancel& cancel) {
  return http_.send({.url = bucket_.url(key, current_region()).text()}, cancel);
}

S3Reply S3Client::send_as(const S3Call& call, const Credentials& credentials,
                          const std::string& region, const Cancel& cancel) {
  HttpRequest request = call.request;
  sign(request, bucket_.url(call.key, region), call.query, credentials,
       {"s3", region, call.body_sha256.empty() ? to_hex(sha256({})) : call.body_sha256,
        std::time(nullptr)});
  // Proxies drop this header, so it stays out of the signature.
  if (call.ask_before_sending) request.headers["expect"] = "100-continue";
  S3Reply reply{http_.send(request, cancel)};
  reply.error = service_error(reply.response);
  reply.error.message = without_secret(without_secret(reply.error.message, credentials.secret),
                                       credentials.session_token);
  return reply;
}

void S3Client::check_reachable(const S3Reply& reply, const std::string& region) const {
  const int status = reply.response.status;
  if (status < 300) return;
  check_clock(reply);
  if (reply.error.code == "NoSuchBucket") {
    fail(Code::kDenied,
         "the bucket {} does not exist; create it, or check its name and AWS_ENDPOINT_URL",
         quote(bucket_.name));
  }
  if (refuses_credentials(reply)) {
    with_context("the credentials are wrong or have expired",
                 [&] { fail_reply(reply.response, reply.error); });
  }
  if (status < 400) {
    const std::string other_region = named_region(reply);
    fail(Code::kDenied,
         "the server redirects ({}) to {}; set AWS_REGION and AWS_ENDPOINT_URL to the bucket's own",
         status, other_region.empty() ? "another address" : "region " + other_region);
  }
  if (reply.error.code == "AuthorizationHeaderMalformed") {
    with_context(fmt::format("region {} or the access key id was refused", region),
                 [&] { fail_reply(reply.response, reply.error); });
  }
}

std::string S3Client::current_region() {
  Region& region = region_.get();
  const std::lock_guard lock(region.mutex);
  return region.name.empty() ? bucket_.region : region.name;
}

void S3Client::move_to(const std::string& region) {
  Region& shared = region_.get();
  const std::lock_guard lock(shared.mutex);
  shared.name = region;
}

}  // namespace pulse::aws
