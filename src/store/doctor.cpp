#include "store/doctor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <random>

#include "base/fail.h"
#include "base/file.h"
#include "base/text.h"
#include "store/conformance.h"
#include "store/remote_store.h"

namespace pulse {
namespace {

using Status = Finding::Status;
using Clock = std::chrono::steady_clock;

constexpr ReadOptions kFresh{.max_bytes = 64 * kMiB, .fresh = true};
constexpr ReadOptions kCached{.max_bytes = 64 * kMiB};
constexpr std::string_view kSample = "Written by pulse doctor, and safe to delete.\n";
constexpr int kParallelTransfers = 4;
constexpr const char* kFixCdn =
    "set the CDN not to cache 404 and 403 answers, and to keep the query string in its cache key";

// What each service calls the right that a check needs.
struct Permission {
  std::string_view s3;
  std::string_view google;
  std::string_view hub;
};
constexpr Permission kGetting{"s3:GetObject", "storage.objects.get", "read"};
constexpr Permission kPutting{"s3:PutObject", "storage.objects.create", "write"};
constexpr Permission kListing{"s3:ListBucket", "storage.objects.list", "read"};
constexpr Permission kDeleting{"s3:DeleteObject", "storage.objects.delete", "write"};

Finding passed(std::string detail) { return {.detail = std::move(detail)}; }
Finding warning(std::string detail, std::string remedy) {
  return {.status = Status::kWarning, .detail = std::move(detail), .remedy = std::move(remedy)};
}
Finding failure(std::string detail, std::string remedy) {
  return {.status = Status::kFailed, .detail = std::move(detail), .remedy = std::move(remedy)};
}

template <typename Action>
Seconds time_of(Action&& action) {
  const Clock::time_point start = Clock::now();
  action();
  return Clock::now() - start;
}

template <typename Action>
Seconds time_in_parallel(Action&& action) {
  return time_of([&] {
    std::vector<std::future<void>> transfers(kParallelTransfers);
    for (int index = 0; index < kParallelTransfers; ++index) {
      transfers[index] = std::async(std::launch::async, action, index);
    }
    for (std::future<void>& transfer : transfers) transfer.get();
  });
}

Finding bandwidth(uint64_t object_bytes, Seconds time) {
  const double rate =
      static_cast<double>(object_bytes) * kParallelTransfers * 8 / 1e6 / time.count();
  Finding finding = passed(fmt::format("{:.1f} Mbit/s, with {} objects of {} KiB at once", rate,
                                       kParallelTransfers, object_bytes / kKiB));
  finding.megabits_per_second = rate;
  return finding;
}

// Random, so that nothing on the way can compress it.
Bytes incompressible_bytes(uint64_t size) {
  std::mt19937_64 random(size);
  Bytes bytes(size);
  for (size_t at = 0; at + 8 <= size; at += 8) store(bytes.data() + at, random());
  return bytes;
}

bool came_from_cache(const HttpResponse& response) {
  for (const char* name : {"cf-cache-status", "x-cache", "x-cache-status", "cache-status"}) {
    if (lower_case(response.header(name)).find("hit") != std::string::npos) return true;
  }
  return !response.header("age").empty();
}

class StoreChecks {
 public:
  StoreChecks(const std::string& location, const DoctorOptions& options)
      : store_(open_store(location)),
        remote_(dynamic_cast<RemoteStore*>(store_.get())),
        cancel_(options.cancel) {
    if (options.conformance) second_client_ = open_store(location);
    if (options.public_url)
      public_ = open_http_store(*options.public_url, Environment::of_process());
  }
  StoreChecks(const StoreChecks&) = delete;
  StoreChecks& operator=(const StoreChecks&) = delete;
  ~StoreChecks() { remove_leftovers(); }

  std::vector<Finding> run() {
    const bool readable = check("read", kGetting, [&] { return read(); });
    if (unreachable_) return findings_;
    if (readable) check("latency", kGetting, [&] { return latency(); });
    if (remote_ != nullptr) check("clock", kGetting, [&] { return clock(server_lead()); });
    if (readable && store_->writable()) check_writing();
    if (readable && !store_->writable()) check("cdn", kGetting, [&] { return cache_headers(); });
    if (second_client_ && !store_->writable()) {
      check("conformance", kPutting, [] {
        return failure("the test must write, and this address is read-only",
                       "run it on the folder or the bucket's own address");
      });
    }
    return findings_;
  }

 private:
  void check_writing() {
    const bool written = check("write", kPutting, [&] { return write(); });
    check("list", kListing, [&] { return list(written); });
    if (!written) return;
    if (remote_ == nullptr) check("clock", kPutting, [&] { return clock(file_server_lead()); });
    check("conditional_writes", kPutting, [&] { return conditional_writes(); });
    if (check("upload", kPutting, [&] { return upload(); })) {
      check("download", kGetting, [&] { return download(); });
    }
    if (public_ && check("public_read", kGetting, [&] { return public_read(); })) {
      check("cdn", kGetting, [&] { return cached_absence(); });
    }
    check("delete", kDeleting, [&] { return remove(); });
    if (second_client_) check("conformance", kPutting, [&] { return conformance(); });
  }

  // Records what `test` finds or throws. False if it failed.
  template <typename Test>
  bool check(const char* name, const Permission& permission, Test&& test) {
    Finding finding;
    try {
      finding = test();
    } catch (const Error& error) {
      cancel_.check();
      unreachable_ = error.code() == Code::kUnavailable;
      finding = failure(error.what(), remedy_for(error, permission));
    }
    finding.check = name;
    findings_.push_back(finding);
    return finding.status != Status::kFailed;
  }

  [[nodiscard]] std::string remedy_for(const Error& error, const Permission& permission) const {
    if (remote_ == nullptr) return "check the folder's path, permissions and free space";
    if (error.code() != Code::kDenied) return "check the address, the network and any proxy";
    const std::string_view message = error.what();
    if (message.find("kms:") != std::string_view::npos) {
      return "grant kms:Decrypt on the bucket's KMS key, and kms:GenerateDataKey to write";
    }
    if (message.find("AccessDenied") != std::string_view::npos) {
      return how_to_grant(permission);
    }
    return "check the location, the endpoint and the credentials";
  }

  [[nodiscard]] std::string how_to_grant(const Permission& permission) const {
    const std::string place = store_->describe();
    if (place.starts_with("gs://")) {
      return fmt::format("grant {} on this bucket, as roles/storage.objectUser does",
                         permission.google);
    }
    if (place.starts_with("hf://")) {
      return fmt::format("use the S3 credentials of a token that may {} this bucket",
                         permission.hub);
    }
    return fmt::format("grant {} on this bucket and prefix", permission.s3);
  }

  std::string scratch_key(std::string_view name) {
    return written_.emplace_back(folder_ + std::string(name));
  }

  void create(const std::string& key, ByteView body) {
    // The key is new, so it can only have been taken by an earlier try of this call.
    static_cast<void>(store_->create(key, body, cancel_));
  }

  Finding read() {
    if (store_->size("versions/000000000000.json", cancel_))
      return passed("a stream is here, and can be read");
    if (store_->writable()) return passed("the store answers; no stream is visible here yet");
    return warning("the server answers, but shows no stream here",
                   "if one has been published, check the address and that its objects are public");
  }

  Finding latency() {
    std::vector<Seconds> times(7);
    for (Seconds& time : times) time = time_of([&] { store_->get("latest", kFresh, cancel_); });
    std::sort(times.begin(), times.end());
    const Seconds median = times[times.size() / 2];
    Finding finding = passed(fmt::format("{:.2f} ms for a small read", median.count() * 1000));
    finding.latency = median;
    return finding;
  }

  std::optional<Seconds> server_lead() {
    return remote_->get_unsigned(folder_ + "clock", cancel_).clock_lead();
  }

  // A file server stamps files by its own clock.
  std::optional<Seconds> file_server_lead() {
    const std::string key = scratch_key("clock");
    create(key, view_of(kSample));
    const std::chrono::nanoseconds stamp(
        File::open(fs::path(store_->describe()) / key).stamp().modified_ns);
    return std::chrono::system_clock::now().time_since_epoch() - stamp;
  }

  static Finding clock(std::optional<Seconds> lead) {
    const char* remedy =
        "keep this machine's clock right with NTP; S3 refuses requests 15 minutes off";
    if (!lead) return warning("the server does not say what time it is", remedy);
    const double gap = std::abs(lead->count());
    const std::string detail = gap < 2
                                   ? "this machine's clock is within 2 s of the store's"
                                   : fmt::format("this machine's clock is {:.0f} s {} the store's",
                                                 gap, lead->count() > 0 ? "ahead of" : "behind");
    return gap < 60 ? passed(detail) : warning(detail, remedy);
  }

  Finding write() {
    sample_ = scratch_key("sample");
    try {
      create(sample_, view_of(kSample));
    } catch (const Error& error) {
      if (error.code() == Code::kDenied) written_.clear();
      throw;
    }
    if (store_->get(sample_, kFresh, cancel_) == bytes_of(kSample))
      return passed("an object was written and read back");
    return failure("an object was written, but does not read back",
                   how_to_grant(kGetting) + ", and check any proxy or cache on the way");
  }

  Finding list(bool written) {
    const std::vector<StoredObject> objects = store_->list(folder_, cancel_);
    if (written && objects.empty()) {
      return warning("a new object is missing from the listing",
                     "none is needed, but gc may leave objects until a later run");
    }
    return passed("objects can be listed");
  }

  Finding conditional_writes() {
    const bool overwrote = store_->create(sample_, view_of("A second write.\n"), cancel_);
    if (!overwrote) return passed("a second create of one key is refused");
    return failure(
        "the store ignores the condition of a create, so two publishers could overwrite each "
        "other's versions",
        "use a store with conditional writes (for Google, its gs:// address), or --single-writer "
        "if "
        "there is only one publisher");
  }

  Finding conformance() {
    const std::vector<std::string> broken = broken_rules(*store_, *second_client_, cancel_);
    if (broken.empty()) return passed("the store keeps every rule that PULSE relies on");
    return failure(
        fmt::format("{}", fmt::join(broken, "; ")),
        "do not keep a stream here until the server, or a proxy on the way, is put right");
  }

  // Objects grow until a round takes long enough to measure, so a slow link is not kept busy.
  Finding upload() {
    constexpr uint64_t kLargest = 16 * kMiB;
    for (uint64_t size = 256 * kKiB;; size *= 4) {
      payload_ = incompressible_bytes(size);
      payload_keys_.clear();
      for (int index = 0; index < kParallelTransfers; ++index) {
        payload_keys_.push_back(scratch_key(fmt::format("{}-{}", size, index)));
      }
      const Seconds time =
          time_in_parallel([&](int index) { create(payload_keys_[index], payload_); });
      if (size == kLargest || time > Seconds(1)) return bandwidth(size, time);
    }
  }

  Finding download() {
    std::vector<std::optional<Bytes>> copies(kParallelTransfers);
    const Seconds time = time_in_parallel(
        [&](int index) { copies[index] = store_->get(payload_keys_[index], kCached, cancel_); });
    if (std::count(copies.begin(), copies.end(), payload_) == kParallelTransfers)
      return bandwidth(payload_.size(), time);
    return failure("an object came back changed", "check the store, and any proxy on the way");
  }

  Finding public_read() {
    if (public_->get(sample_, kFresh, cancel_))
      return passed(public_->describe() + " serves this location");
    return failure(public_->describe() + " does not serve an object that was just written",
                   "make the objects public, and check that the address ends in the same prefix");
  }

  Finding cached_absence() {
    const std::string key = scratch_key("late.json");
    public_->get(key, kCached, cancel_);
    public_->get(key, kFresh, cancel_);
    create(key, view_of(kSample));
    if (public_->get(key, kCached, cancel_)) return passed("a new object is served at once");
    if (public_->get(key, kFresh, cancel_)) {
      return warning(
          "the CDN remembers 404s; followers get past that, since it keys on the query string",
          kFixCdn);
    }
    return failure(
        "the CDN remembers 404s whatever the query string, so followers see each version late",
        kFixCdn);
  }

  Finding cache_headers() {
    const std::string key = folder_ + "absent.json";
    remote_->get_unsigned(key, cancel_);
    if (!came_from_cache(remote_->get_unsigned(key, cancel_))) {
      return passed(
          "no header shows a remembered 404; to be sure, check the writable location with this as "
          "its public URL");
    }
    return warning(
        "the CDN remembers 404s; followers get past that only if it keys on the query string",
        kFixCdn);
  }

  Finding remove() {
    for (const std::string& key : written_) store_->remove(key, cancel_);
    written_.clear();
    if (!store_->size(sample_, cancel_)) return passed("objects can be deleted");
    return failure("a deleted object is still there",
                   "check the bucket's retention settings, and any cache on the way");
  }

  // After a failure or a cancellation. It gives up soon, so that Ctrl-C stays quick.
  void remove_leftovers() noexcept {
    if (written_.empty()) return;
    try {
      const Cancel briefly = Cancel().child(Seconds(1.5));
      for (const std::string& key : written_) store_->remove(key, briefly);
    } catch (const std::exception&) {
      return;  // The objects are harmless.
    }
  }

  std::shared_ptr<Store> store_;
  RemoteStore* remote_;  // Null for a folder.
  std::shared_ptr<RemoteStore> public_;
  std::shared_ptr<Store> second_client_;  // Null unless the conformance test is wanted.
  Cancel cancel_;
  std::string folder_ = "doctor/" + random_hex(8) + "/";
  std::vector<std::string> written_;
  std::string sample_;
  Bytes payload_;
  std::vector<std::string> payload_keys_;
  bool unreachable_ = false;
  std::vector<Finding> findings_;
};

}  // namespace

std::string_view status_name(Finding::Status status) {
  if (status == Status::kOk) return "ok";
  return status == Status::kWarning ? "warning" : "failed";
}

std::vector<Finding> doctor(const std::string& location, const DoctorOptions& options) {
  return StoreChecks(location, options).run();
}

}  // namespace pulse
