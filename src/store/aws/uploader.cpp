#include "store/aws/uploader.h"

#include <openssl/evp.h>

#include <array>

#include "base/fail.h"
#include "base/sha256.h"
#include "store/key.h"

namespace pulse::aws {
namespace {

constexpr const char* kCondition = "if-none-match";
constexpr const char* kChecksum = "content-md5";
constexpr uint64_t kLargeBody = kMiB;

S3Call upload_call(const std::string& key, ByteView body, const char* cache_control) {
  const char* type = key.ends_with(".json") ? "application/json" : "application/octet-stream";
  return {.key = key,
          .request = {.method = "PUT",
                      .headers = {{"cache-control", cache_control}, {"content-type", type}},
                      .body = body},
          .body_sha256 = to_hex(sha256(body))};
}

// MD5, because some servers that demand a checksum refuse the x-amz-checksum headers.
std::string content_md5(ByteView body) {
  std::array<uint8_t, 16> digest{};
  if (EVP_Digest(body.data(), body.size(), digest.data(), nullptr, EVP_md5(), nullptr) != 1) {
    fail(Code::kDenied, "the bucket demands an MD5 checksum, which this system's OpenSSL forbids");
  }
  std::array<uint8_t, 25> base64{};
  const size_t length = EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  return std::string(text_of(ByteView(base64).first(length)));
}

bool demands_checksum(const S3Reply& reply) {
  return reply.response.status == 400 &&
         (reply.error.code == "MissingContentMD5" || reply.error.mentions(kChecksum) ||
          reply.error.mentions("x-amz-checksum"));
}

bool rejects_condition(const S3Reply& reply) {
  return reply.response.status == 501 || reply.error.code == "NotImplemented" ||
         (reply.response.status == 400 && reply.error.mentions(kCondition));
}

}  // namespace

// Google and the Hub document their conditions, so those are never dropped. Google always gets a
// checksum, because an access token signs no body.
Uploader::Uploader(S3Client& client)
    : client_(client),
      condition_(client.bucket().service == Service::kS3 ? Condition::kUnknown
                                                         : Condition::kHonoured),
      needs_checksum_(client.bucket().service == Service::kGoogle) {}

S3Call Uploader::create_call(const std::string& key, ByteView body) const {
  // A day, not for ever: a stream may be deleted and started again under the same keys.
  S3Call call = upload_call(key, body, "max-age=86400");
  if (client_.bucket().service == Service::kGoogle) {
    call.request.headers["x-goog-if-generation-match"] = "0";  // It ignores If-None-Match here.
  } else {
    call.request.headers[kCondition] = "*";
  }
  return call;
}

S3Call Uploader::overwrite_call(const std::string& key, ByteView body) {
  return upload_call(key, body, "no-cache");
}

S3Reply Uploader::send(S3Call& call, const Cancel& cancel) {
  const bool large = call.request.body.size() > kLargeBody;
  if (large && call.request.headers.contains(kCondition) && condition_ == Condition::kUnknown) {
    // A refusal may come only after the whole body, so a small object tests the server first.
    send_adapted(create_call(kProbeKey, view_of(kProbeText)), cancel);
  }
  const S3Call this_try = call;
  // A retry asks first: this try may have succeeded, or the server may refuse it and hang up before
  // its reason can be read.
  call.ask_before_sending = large;
  return send_adapted(this_try, cancel);
}

S3Reply Uploader::send_adapted(S3Call call, const Cancel& cancel) {
  Headers& headers = call.request.headers;
  const bool creates = headers.contains(kCondition);
  if (condition_ == Condition::kUnsupported) headers.erase(kCondition);
  for (;;) {
    if (needs_checksum_ && !headers.contains(kChecksum)) {
      headers[kChecksum] = content_md5(call.request.body);
    }
    S3Reply reply = client_.send(call, cancel);
    if (demands_checksum(reply) && !headers.contains(kChecksum)) {
      needs_checksum_ = true;
      continue;
    }
    // If the server rejects If-None-Match, the write is sent without it, and honours_create_only
    // reports that creates can overwrite. The header is never dropped once it has been honoured.
    if (rejects_condition(reply) && condition_ != Condition::kHonoured &&
        headers.erase(kCondition) == 1) {
      continue;
    }
    if (creates) learn_condition(reply.response.status, headers.contains(kCondition));
    return reply;
  }
}

void Uploader::learn_condition(int status, bool was_sent) {
  if (status == 412) condition_ = Condition::kHonoured;
  if (status != 200) return;
  Condition unknown = Condition::kUnknown;
  condition_.compare_exchange_strong(unknown,
                                     was_sent ? Condition::kAccepted : Condition::kUnsupported);
}

}  // namespace pulse::aws
