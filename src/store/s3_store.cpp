#include <pugixml.hpp>
#include <set>

#include "base/text.h"
#include "store/aws/s3_client.h"
#include "store/aws/uploader.h"
#include "store/http/retry.h"
#include "store/key.h"
#include "store/listing.h"
#include "store/remote_store.h"

namespace pulse {
namespace {

using aws::S3Call;
using aws::S3Reply;
using aws::Service;

constexpr uint64_t kLargestListPage = 16 * kMiB;

struct ListPage {
  std::vector<StoredObject> objects;  // With whole keys.
  std::string next;                   // Empty on the last page.
};

[[noreturn]] void fail_not_s3(const HttpResponse& response) {
  fail(Code::kUnavailable,
       "the answer ({}) did not come from S3; a proxy may have sent its own page, or the endpoint "
       "is wrong",
       response.status);
}

[[noreturn]] void fail_call(const S3Reply& reply) {
  const int status = reply.response.status;
  if (status < 300 || (status == 404 && reply.error.code.empty())) fail_not_s3(reply.response);
  fail_reply(reply.response, reply.error);
}

void check_written(const S3Reply& reply) {
  const HttpResponse& response = reply.response;
  // S3 sends an ETag and no body; some S3-compatible servers add a receipt.
  const std::string_view body = trimmed(text_of(response.body));
  const bool plain = body.empty() || body.find("<PutObjectResponse") != std::string_view::npos;
  if (response.status != 200 || response.header("etag").empty() || !plain) fail_call(reply);
}

ListPage parse_page(const S3Reply& reply) {
  const Bytes& body = reply.response.body;
  pugi::xml_document document;
  if (reply.response.status != 200 || !document.load_buffer(body.data(), body.size()))
    fail_call(reply);
  const pugi::xml_node result = document.child("ListBucketResult");
  if (result.empty()) fail_call(reply);
  ListPage page;
  for (const pugi::xml_node entry : result.children("Contents")) {
    const std::optional<uint64_t> size = parse_decimal(entry.child_value("Size"));
    if (!size) fail_call(reply);
    page.objects.push_back({entry.child_value("Key"), *size});
  }
  if (result.child("IsTruncated").text().as_bool()) {
    page.next = result.child_value("NextContinuationToken");
    if (page.next.empty())
      fail(Code::kUnavailable, "the listing is cut short, with no way to go on");
  }
  return page;
}

S3Call first_byte_of(const std::string& key) {
  return {.key = key, .request = {.headers = {{"range", std::string(kFirstByteRange)}}}};
}

// On Cloudflare R2, whoever may read may also list.
bool is_on_r2(const aws::Bucket& bucket) {
  return bucket.endpoint && bucket.endpoint->host.ends_with(".r2.cloudflarestorage.com");
}

// SeaweedFS answers for the name of a folder as if it were an empty object, with an empty ETag.
bool is_folder(const HttpResponse& response) {
  return response.status == 200 && response.body.empty() && response.header("etag") == R"("")";
}

class S3Store final : public RemoteStore {
 public:
  S3Store(aws::Bucket bucket, const Environment& environment, HttpSettings settings)
      : retries_(RetryPolicy::from(environment)),
        client_(std::move(bucket), environment, std::move(settings)) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel& cancel) override {
    check_key(key);
    return retrying("read", key, cancel, [&]() -> std::optional<Bytes> {
      std::optional<S3Reply> reply =
          read({.key = key, .request = {.max_bytes = options.max_bytes}}, options.fresh, cancel);
      if (!reply) return std::nullopt;
      if (reply->response.status != 200) fail_call(*reply);
      return take_object(reply->response, options.max_bytes);
    });
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) override {
    check_key(key);
    return retrying("read", key, cancel, [&]() -> std::optional<uint64_t> {
      const std::optional<S3Reply> reply = read(first_byte_of(key), true, cancel);
      if (!reply) return std::nullopt;
      const std::optional<uint64_t> bytes = size_from_first_byte(reply->response);
      if (!bytes) fail_call(*reply);
      return bytes;
    });
  }

  bool create(const std::string& key, ByteView body, const Cancel& cancel) override {
    check_key(key);
    S3Call call = uploader_.create_call(key, body);
    return retrying("create", key, cancel, [&] {
      const S3Reply reply = uploader_.send(call, cancel);
      if (reply.response.status == 412) return false;
      check_written(reply);
      return true;
    });
  }

  void put(const std::string& key, ByteView body, bool best_effort, const Cancel& cancel) override {
    check_key(key);
    S3Call call = aws::Uploader::overwrite_call(key, body);
    const auto attempt = [&] { check_written(uploader_.send(call, cancel)); };
    if (!best_effort) return retrying("write", key, cancel, attempt);
    call.request.time_limit = kBestEffortTime;
    try {
      attempt();
    } catch (const Error&) {
      cancel.check();
    }
  }

  void remove(const std::string& key, const Cancel& cancel) override {
    check_key(key);
    retrying("delete", key, cancel, [&] {
      const S3Reply reply = client_.send({.key = key, .request = {.method = "DELETE"}}, cancel);
      const bool deleted = reply.response.status < 300 && reply.response.body.empty();
      if (!deleted && reply.error.code != "NoSuchKey") fail_call(reply);
    });
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel& cancel) override {
    check_prefix(prefix);
    return objects_under(client_.bucket().prefix, prefix, list_pages(prefix, cancel));
  }

  std::vector<std::string> all_paths(const Cancel& cancel) override {
    const std::string& root = client_.bucket().prefix;
    std::vector<std::string> paths;
    for (const StoredObject& object : list_pages("", cancel)) {
      if (object.key.starts_with(root)) paths.push_back(object.key.substr(root.size()));
    }
    return paths;
  }

  HttpResponse get_unsigned(const std::string& key, const Cancel& cancel) override {
    return retrying("read", key, cancel, [&] { return client_.get_unsigned(key, cancel); });
  }

  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return client_.bucket().describe(); }

 private:
  template <typename Attempt>
  std::invoke_result_t<Attempt> retrying(std::string_view action, const std::string& key,
                                         const Cancel& cancel, Attempt&& attempt) {
    return with_context(fmt::format("cannot {} {}", action, client_.bucket().describe(key)),
                        [&] { return with_retries(retries_, cancel, attempt); });
  }

  [[nodiscard]] S3Call listing(const std::string& prefix) const {
    return {.query = {{"list-type", "2"}, {"prefix", client_.bucket().prefix + prefix}},
            .request = {.max_bytes = kLargestListPage}};
  }

  // By their whole names in the bucket.
  std::vector<StoredObject> list_pages(const std::string& prefix, const Cancel& cancel) {
    S3Call call = listing(prefix);
    std::vector<StoredObject> listed;
    std::set<std::string> tokens;
    for (;;) {
      const ListPage page =
          retrying("list", prefix, cancel, [&] { return parse_page(client_.send(call, cancel)); });
      listed.insert(listed.end(), page.objects.begin(), page.objects.end());
      if (page.next.empty()) break;
      if (!tokens.insert(page.next).second) {
        fail(Code::kUnavailable, "the listing of {} goes round in a circle", describe());
      }
      call.query["continuation-token"] = page.next;
    }
    return listed;
  }

  // Empty if the key is absent.
  std::optional<S3Reply> read(S3Call call, bool fresh, const Cancel& cancel) {
    // Google caches the objects of a public bucket, by their address.
    if (fresh && client_.bucket().service == Service::kGoogle) {
      call.query["x-pulse-fresh"] = random_hex(8);
    }
    S3Reply reply = client_.send(call, cancel);
    if (reply.error.code == "NoSuchKey") {
      absence_ = Absence::kReported;
      return std::nullopt;
    }
    if (reply.error.code == "AccessDenied" && denial_means_missing(reply, call.key, cancel)) {
      return std::nullopt;
    }
    if (is_folder(reply.response)) return std::nullopt;
    if (reply.response.status < 300 && !reply.redirected && reply.response.header("etag").empty()) {
      fail_not_s3(reply.response);
    }
    return reply;
  }

  // AWS answers AccessDenied for a missing key when the caller may not list. That is taken as
  // absence unless something shows that the read itself was refused.
  bool denial_means_missing(const S3Reply& denial, const std::string& key, const Cancel& cancel) {
    // Google names the permission that is lacking, and the Hub has none for listing alone.
    if (client_.bucket().service != Service::kS3) {
      return denial.error.mentions("storage.objects.list");
    }
    if (reports_missing_keys(denial.response) || is_on_r2(client_.bucket())) return false;
    // A directory bucket's session may always list, and only an object that exists has a KMS key.
    if (client_.bucket().is_directory() || denial.error.mentions("ciphertext")) return false;
    if (denial.error.mentions("not authorized to perform")) {
      return denial.error.mentions("s3:listbucket");
    }
    if (absence_ == Absence::kDenied) return true;
    S3Call call = listing(key);
    call.query["max-keys"] = "1";
    const S3Reply reply = client_.send(call, cancel);
    if (reply.error.code == "AccessDenied") {
      if (absence_ == Absence::kReported) return false;  // So access has been withdrawn.
      absence_ = Absence::kDenied;
      return true;
    }
    const ListPage page = parse_page(reply);
    if (page.objects.empty() || page.objects.front().key != client_.bucket().prefix + key) {
      return true;
    }
    // It is there, but may have been created only since it was asked for.
    return client_.send(first_byte_of(key), cancel).error.code != "AccessDenied";
  }

  // How the server has answered for missing keys.
  enum class Absence : uint8_t { kUnknown, kReported, kDenied };

  RetryPolicy retries_;
  aws::S3Client client_;
  aws::Uploader uploader_{client_};
  std::atomic<Absence> absence_{Absence::kUnknown};
};

}  // namespace

std::shared_ptr<RemoteStore> open_s3_store(const std::string& location,
                                           const Environment& environment) {
  const bool is_s3 = aws::service_of(location) == Service::kS3;
  const aws::Profile profile = is_s3 ? aws::Profile::selected(environment) : aws::Profile();
  HttpSettings settings = HttpSettings::from(environment);
  if (environment.get("AWS_CA_BUNDLE").empty() && !profile.get("ca_bundle").empty()) {
    settings.ca_bundle = profile.get("ca_bundle");
  }
  return std::make_shared<S3Store>(aws::Bucket::locate(location, environment, profile), environment,
                                   std::move(settings));
}

}  // namespace pulse
