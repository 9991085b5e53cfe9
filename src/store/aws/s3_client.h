#pragma once

#include "store/aws/bucket.h"
#include "store/aws/credentials.h"
#include "store/http/reply.h"

namespace pulse::aws {

struct S3Call {
  std::string key;  // Empty for a call on the bucket.
  Query query;
  HttpRequest request;              // Without its address and signature.
  std::string body_sha256;          // In hex. Empty for no body.
  bool ask_before_sending = false;  // Costs a round trip, but a refused body is never sent.
};

struct S3Reply {
  HttpResponse response;
  ServiceError error;  // With no secret in it.
};

// Makes signed calls on one bucket. Threads may share it.
class S3Client {
 public:
  S3Client(Bucket bucket, const Environment& environment, HttpSettings settings);

  // One attempt, but it moves to the bucket's region and replaces stale credentials by itself.
  // Throws kDenied for a refusal that no call could get past; returns any other reply.
  S3Reply send(const S3Call& call, const Cancel& cancel);
  HttpResponse get_unsigned(const std::string& key, const Cancel& cancel);

  [[nodiscard]] const Bucket& bucket() const { return bucket_; }

 private:
  struct Region {
    std::mutex mutex;
    std::string name;  // Empty until the server has named one.
  };

  S3Reply send_as(const S3Call& call, const Credentials& credentials, const std::string& region,
                  const Cancel& cancel);
  void check_reachable(const S3Reply& reply, const std::string& region) const;
  std::string current_region();
  void move_to(const std::string& region);

  Bucket bucket_;
  HttpClient http_;
  CredentialCache credentials_;
  PerProcess<Region> region_;
};

}  // namespace pulse::aws
