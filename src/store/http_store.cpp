#include "store/http/reply.h"
#include "store/http/retry.h"
#include "store/http/url.h"
#include "store/key.h"
#include "store/remote_store.h"

namespace pulse {
namespace {

// Returns if the refusal means only that the object is absent.
void expect_absence(const HttpResponse& response) {
  const ServiceError error = service_error(response);
  if ((response.status == 404 || response.status == 410) && error.code != "NoSuchBucket") return;
  // A bucket that may be read but not listed answers AccessDenied for a missing key.
  if (response.status == 403 && error.code == "AccessDenied" && !reports_missing_keys(response))
    return;
  fail_reply(response, error);
}

class HttpStore final : public RemoteStore {
 public:
  HttpStore(const Url& url, const Environment& environment)
      : base_(url.text()),
        retries_(RetryPolicy::from(environment)),
        client_(HttpSettings::from(environment)) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel& cancel) override {
    bool fresh = options.fresh;
    return reading(key, cancel, [&]() -> std::optional<Bytes> {
      // A retry goes past caches, in case one has kept the bad reply.
      HttpRequest request = request_for(key, std::exchange(fresh, true));
      request.max_bytes = options.max_bytes;
      HttpResponse response = client_.send(request, cancel);
      if (response.status == 200) return take_object(response, options.max_bytes);
      expect_absence(response);
      return std::nullopt;
    });
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) override {
    return reading(key, cancel, [&] {
      HttpRequest request = request_for(key, true);
      request.headers["range"] = kFirstByteRange;
      const HttpResponse response = client_.send(request, cancel);
      const std::optional<uint64_t> bytes = size_from_first_byte(response);
      if (!bytes) expect_absence(response);
      return bytes;
    });
  }

  HttpResponse get_unsigned(const std::string& key, const Cancel& cancel) override {
    return reading(key, cancel, [&] { return client_.send(request_for(key, false), cancel); });
  }

  bool create(const std::string& /*key*/, ByteView /*body*/, const Cancel& /*cancel*/) override {
    refuse();
  }
  void put(const std::string& /*key*/, ByteView /*body*/, bool /*best_effort*/,
           const Cancel& /*cancel*/) override {
    refuse();
  }
  void remove(const std::string& /*key*/, const Cancel& /*cancel*/) override { refuse(); }
  std::vector<StoredObject> list(const std::string& /*prefix*/, const Cancel& /*cancel*/) override {
    refuse();
  }
  std::vector<std::string> all_paths(const Cancel& /*cancel*/) override { refuse(); }

  [[nodiscard]] bool writable() const override { return false; }
  [[nodiscard]] std::string describe() const override { return base_; }

 private:
  [[noreturn]] void refuse() const {
    fail(Code::kDenied,
         "{} is read-only; to write or list, use the bucket's own address or the folder", base_);
  }

  [[nodiscard]] HttpRequest request_for(const std::string& key, bool fresh) const {
    HttpRequest request{.url = base_ + "/" + key, .follow_redirects = true};
    if (fresh) {
      // CDNs ignore these headers but key on the query; some proxies do the opposite.
      request.url += "?x-pulse-fresh=" + random_hex(8);
      request.headers = {{"cache-control", "no-cache"}, {"pragma", "no-cache"}};
    }
    return request;
  }

  template <typename Attempt>
  std::invoke_result_t<Attempt> reading(const std::string& key, const Cancel& cancel,
                                        Attempt&& attempt) {
    check_key(key);
    return with_context(fmt::format("cannot read {}/{}", base_, key),
                        [&] { return with_retries(retries_, cancel, attempt); });
  }

  std::string base_;
  RetryPolicy retries_;
  HttpClient client_;
};

}  // namespace

std::shared_ptr<RemoteStore> open_http_store(const std::string& location,
                                             const Environment& environment) {
  return std::make_shared<HttpStore>(Url::parse(location, "the stream's address"), environment);
}

}  // namespace pulse
