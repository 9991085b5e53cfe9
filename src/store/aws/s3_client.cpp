#include "store/aws/s3_client.h"

#include <cmath>

#include "base/fail.h"
#include "base/sha256.h"
#include "base/text.h"
#include "store/aws/credential_services.h"
#include "store/aws/service_credentials.h"

namespace pulse::aws {
namespace {

constexpr Seconds kAllowedSkew{15 * 60};
constexpr const char* kPayer = "x-amz-request-payer";

bool says_expired(const S3Reply& reply) {
  return reply.error.code == "ExpiredToken" || reply.error.code == "ExpiredTokenException";
}

bool refuses_credentials(const S3Reply& reply) {
  const std::string& code = reply.error.code;
  return reply.response.status == 401 || says_expired(reply) || code == "InvalidToken" ||
         code == "InvalidTokenId" || code == "TokenRefreshRequired" ||
         code == "InvalidAccessKeyId" || code == "SignatureDoesNotMatch" ||
         code == "InvalidSecurity" || code == "InvalidAuthentication";
}

// Whether a read was sent on to a presigned address. Amazon's redirects to another region are not
// such: they come with an error code.
bool redirects_read(const S3Call& call, const S3Reply& reply) {
  return call.request.method == "GET" && !call.key.empty() && !reply.response.redirect.empty() &&
         reply.error.code.empty();
}

bool may_pay(const Bucket& bucket, const Environment& environment) {
  if (bucket.service != Service::kS3 || bucket.is_directory()) return false;
  constexpr std::string_view kName = "PULSE_S3_REQUESTER_PAYS";
  const std::string value = lower_case(environment.get(kName));
  if (value.empty() || environment.is_true(kName)) return true;
  if (value == "false" || value == "0") return false;
  fail(Code::kInvalidArgument, "{} is {}; it must be true or false", kName, quote(value));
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
    : bucket_(std::move(bucket)),
      http_(std::move(settings)),
      credentials_(credentials_for(bucket_.service, environment, http_)),
      sessions_([this](const Cancel& cancel) { return create_session(cancel); }),
      payment_(may_pay(bucket_, environment) ? Payment::kNotYetOffered : Payment::kNever) {}

S3Reply S3Client::send(const S3Call& call, const Cancel& cancel) {
  return send_with(bucket_.is_directory() ? sessions_ : credentials_, call, cancel);
}

HttpResponse S3Client::get_unsigned(const std::string& key, const Cancel& cancel) {
  return http_.send({.url = bucket_.url(key, current_region()).text()}, cancel);
}

S3Reply S3Client::send_with(CredentialCache& cache, const S3Call& call, const Cancel& cancel) {
  Signing signing{.service = bucket_.is_directory() ? "s3express" : "s3",
                  .body_sha256 = call.body_sha256.empty() ? to_hex(sha256({})) : call.body_sha256};
  if (bucket_.service == Service::kGoogle) {
    signing.service = "storage";
    signing.for_google = true;
  }
  if (&cache == &sessions_) signing.token_header = "x-amz-s3session-token";
  bool moved = false;
  bool renewed = false;
  for (;;) {
    const Credentials credentials = cache.get(cancel);
    signing.region = current_region();
    signing.time = std::time(nullptr);
    const bool pays = payment_ == Payment::kOffered;
    S3Reply reply = send_signed(call, credentials, signing, pays, cancel);
    const std::string other_region = named_region(reply);
    if (!other_region.empty() && other_region != signing.region && !std::exchange(moved, true)) {
      move_to(other_region);
      continue;
    }
    if (refuses_credentials(reply) && !std::exchange(renewed, true) &&
        (cache.replace(credentials, cancel) || says_expired(reply))) {
      continue;
    }
    if (learn_payment(call, reply, pays)) continue;
    if (redirects_read(call, reply)) return follow(call, reply.response.redirect, cancel);
    check_reachable(reply, signing.region);
    return reply;
  }
}

S3Reply S3Client::send_signed(const S3Call& call, const Credentials& credentials,
                              const Signing& signing, bool pays, const Cancel& cancel) {
  HttpRequest request = call.request;
  if (pays) request.headers[kPayer] = "requester";
  sign(request, bucket_.url(call.key, signing.region), call.query, credentials, signing);
  // Proxies drop this header, so it stays out of the signature.
  if (call.ask_before_sending) request.headers["expect"] = "100-continue";
  S3Reply reply{http_.send(request, cancel)};
  reply.error = service_error(reply.response);
  for (const std::string& secret :
       {credentials.secret, credentials.session_token, credentials.access_token}) {
    reply.error.message = without_secret(reply.error.message, secret);
  }
  return reply;
}

bool S3Client::learn_payment(const S3Call& call, const S3Reply& reply, bool paid) {
  const int status = reply.response.status;
  if (paid) {
    // A 501 for an upload means that If-None-Match is unsupported, which Uploader handles.
    const bool refused = ((status == 400 || status == 501) && reply.error.mentions(kPayer)) ||
                         (status == 501 && call.request.method != "PUT");
    if (refused) payment_ = Payment::kNever;
    return refused;
  }
  if (reply.error.code != "AccessDenied") return false;
  Payment not_yet = Payment::kNotYetOffered;
  payment_.compare_exchange_strong(not_yet, Payment::kOffered);
  return payment_ == Payment::kOffered;
}

// The address is presigned, so the request carries no credentials, and errors do not quote it.
S3Reply S3Client::follow(const S3Call& call, const std::string& address, const Cancel& cancel) {
  check_redirect(bucket_.url(call.key, bucket_.region).text(), address);
  HttpRequest request = call.request;
  request.url = address;
  request.follow_redirects = true;
  S3Reply reply{.response = http_.send(request, cancel), .redirected = true};
  reply.error.code = service_error(reply.response).code;
  const int status = reply.response.status;
  if (status >= 300 && status != 416 && reply.error.code != "NoSuchKey") {
    // That says nothing about the object or the credentials, and the next try gets a new address.
    fail(Code::kUnavailable, "the server to which the bucket redirects answered {}", status);
  }
  return reply;
}

Credentials S3Client::create_session(const Cancel& cancel) {
  return with_context("s3express:CreateSession", [&] {
    const S3Reply reply = send_with(credentials_, {.query = {{"session", ""}}}, cancel);
    if (reply.response.status != 200) fail_reply(reply.response, reply.error);
    return session_credentials(text_of(reply.response.body));
  });
}

void S3Client::check_reachable(const S3Reply& reply, const std::string& region) const {
  const int status = reply.response.status;
  if (status < 300) return;
  check_clock(reply);
  const bool is_s3 = bucket_.service == Service::kS3;
  if (reply.error.code == "NoSuchBucket") {
    fail(Code::kDenied, "the bucket {} does not exist; create it, or check its name and {}",
         quote(bucket_.name), is_s3 ? "AWS_ENDPOINT_URL" : "that the credentials may see it");
  }
  if (refuses_credentials(reply)) {
    with_context("the credentials are wrong or have expired",
                 [&] { fail_reply(reply.response, reply.error); });
  }
  if (status < 400 && is_s3) {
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
