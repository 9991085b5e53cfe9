#pragma once

#include <atomic>

#include "store/aws/bucket.h"
#include "store/aws/credentials.h"
#include "store/http/reply.h"

// src/store/aws holds the S3 protocol. S3Client signs a call (sigv4.h) and sends it to a Bucket.
// profile.h reads AWS's configuration files, credentials.h finds and caches credentials, and
// credential_services.h fetches temporary ones. service_credentials.h keeps those of AWS, Google
// and Hugging Face apart. Uploader adapts writes to what a server supports.
namespace pulse::aws {

struct S3Call {
  std::string key;  // Empty for a call on the bucket.
  Query query;
  HttpRequest request;              // Without its address and signature.
  std::string body_sha256;          // In hex. Empty for no body.
  bool ask_before_sending = false;  // Expect: 100-continue. A refused body is then never sent.
};

struct S3Reply {
  HttpResponse response;
  ServiceError error;       // With no secret in it.
  bool redirected = false;  // It came from where the bucket sent the read, such as a CDN.
};

// Makes signed calls on one bucket. Threads may share it.
class S3Client {
 public:
  S3Client(Bucket bucket, const Environment& environment, HttpSettings settings);

  // Does not retry failures. It does repeat the call to reach the bucket's region, to replace stale
  // credentials, to accept requester-pays charges, or to follow the redirect of a read. Throws
  // kDenied for a refusal that every call would get, and returns any other reply.
  S3Reply send(const S3Call& call, const Cancel& cancel);
  HttpResponse get_unsigned(const std::string& key, const Cancel& cancel);

  [[nodiscard]] const Bucket& bucket() const { return bucket_; }

 private:
  struct Region {
    std::mutex mutex;
    std::string name;  // Empty until the server has named one.
  };

  // Whether requests say that the requester pays. Some servers refuse that header, so it is sent
  // only after an AccessDenied.
  enum class Payment : uint8_t { kNotYetOffered, kOffered, kNever };

  S3Reply send_with(CredentialCache& cache, const S3Call& call, const Cancel& cancel);
  S3Reply send_signed(const S3Call& call, const Credentials& credentials, const Signing& signing,
                      bool pays, const Cancel& cancel);
  // Updates payment_ from the reply. True if the call should be sent again.
  bool learn_payment(const S3Call& call, const S3Reply& reply, bool paid);
  S3Reply follow(const S3Call& call, const std::string& address, const Cancel& cancel);
  Credentials create_session(const Cancel& cancel);
  void check_reachable(const S3Reply& reply, const std::string& region) const;
  std::string current_region();
  void move_to(const std::string& region);

  Bucket bucket_;
  HttpClient http_;
  CredentialCache credentials_;
  CredentialCache sessions_;  // A directory bucket's own credentials, which credentials_ obtain.
  std::atomic<Payment> payment_;
  PerProcess<Region> region_;
};

}  // namespace pulse::aws
