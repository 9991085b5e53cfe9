#pragma once

#include <fmt/core.h>

#include <future>

#include "store/aws/sigv4.h"
#include "store/remote_store.h"
#include "support/testing.h"

// The way to the servers that `python -m servers` starts.
namespace pulse::testing {

using Variables = Environment::Variables;

constexpr ReadOptions kAny{.max_bytes = kGiB};
constexpr ReadOptions kFresh{.max_bytes = kGiB, .fresh = true};

inline std::string server_setting(const std::string& name) {
  std::string value = Environment::of_process().get(name);
  if (value.empty()) {
    throw std::runtime_error(name + " is not set; use ctest, or `python -m servers` in tests/");
  }
  return value;
}

// Settings for `endpoint`, under which retries do not wait. `changes` come first.
inline Environment settings_for(const std::string& endpoint, Variables changes = {}) {
  changes.insert({{"AWS_ENDPOINT_URL", endpoint},
                  {"AWS_ACCESS_KEY_ID", server_setting("AWS_ACCESS_KEY_ID")},
                  {"AWS_SECRET_ACCESS_KEY", server_setting("AWS_SECRET_ACCESS_KEY")},
                  {"AWS_EC2_METADATA_DISABLED", "true"},
                  {"AWS_CA_BUNDLE", server_setting("PULSE_TEST_CA")},
                  {"PULSE_STORE_ATTEMPTS", "4"},
                  {"PULSE_STORE_BACKOFF", "0.001"}});
  return Environment(std::move(changes));
}

inline std::string new_s3_location() {
  return fmt::format("s3://{}/{}", server_setting("PULSE_TEST_BUCKET"), random_hex(6));
}

// The variable that holds the address of the mock for "s3", "gs", "gs_token" or "hf".
inline std::string mock_of(const std::string& service) {
  if (service == "s3") return "PULSE_TEST_PROXY";
  return service == "hf" ? "PULSE_TEST_HUB" : "PULSE_TEST_GOOGLE";
}

// Opens `path`, which is BUCKET/PREFIX, through the service's mock. `changes` come first.
inline std::shared_ptr<Store> open_at(const std::string& service, const std::string& path,
                                      Variables changes = {}) {
  const std::string url = server_setting(mock_of(service));
  if (service == "s3") return open_s3_store("s3://" + path, settings_for(url, std::move(changes)));
  changes.insert({{"PULSE_HF_S3_ENDPOINT", url}, {"PULSE_GCS_ENDPOINT", url}});
  if (service == "gs_token") {
    changes.emplace("PULSE_GCS_TOKEN_COMMAND", "echo ya29.secret-token");
  } else if (service == "gs") {
    changes.insert(
        {{"AWS_ACCESS_KEY_ID", "GOOG1TESTKEY"}, {"AWS_SECRET_ACCESS_KEY", "secret-for-google"}});
  } else {
    changes.insert(
        {{"AWS_ACCESS_KEY_ID", "HFAKWRITE"}, {"AWS_SECRET_ACCESS_KEY", "secret-for-writing"}});
  }
  return open_s3_store((service == "hf" ? "hf://buckets/my-org/" : "gs://") + path,
                       settings_for(server_setting("PULSE_TEST_PROXY"), std::move(changes)));
}

// One of the mock servers, with no faults and no requests counted at the start and at the end.
class Mock {
 public:
  explicit Mock(const std::string& variable)
      : url_(server_setting(variable)), client_({.ca_bundle = server_setting("PULSE_TEST_CA")}) {
    reset();
  }
  ~Mock() { reset(); }

  [[nodiscard]] const std::string& url() const { return url_; }

  // `times` of 0 means every time.
  void inject(const std::string& name, int times = 0, const std::string& method = "",
              const std::string& pattern = "") {
    control("inject", {{"name", name},
                       {"times", std::to_string(times)},
                       {"method", method},
                       {"pattern", pattern}});
  }
  // How often the first fault has fired.
  int fired() { return std::stoi(control("fired", {})); }
  int count(const std::string& method = "", const std::string& pattern = "") {
    return std::stoi(control("count", {{"method", method}, {"pattern", pattern}}));
  }
  void reset() { control("reset", {}); }

 private:
  std::string control(std::string_view command, const aws::Query& arguments) {
    const std::string url =
        fmt::format("{}/_control/{}?{}", url_, command, aws::encode_query(arguments));
    const HttpResponse response = client_.send({.url = url}, {});
    EXPECT_EQ(response.status, 200) << url;
    return std::string(text_of(response.body));
  }

  std::string url_;
  HttpClient client_;
};

// The message of the Error that `action` throws.
template <typename Action>
std::string message_of(Action&& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

// Runs `action` with a token that is cancelled as soon as `ready` holds.
template <typename Ready, typename Action>
::testing::AssertionResult stops_when_cancelled(Ready&& ready, Action&& action) {
  const Cancel cancel;
  auto outcome = std::async(std::launch::async,
                            [&] { return fails([&] { action(cancel); }, Code::kCancelled); });
  while (!ready() && outcome.wait_for(Seconds(0.005)) == std::future_status::timeout) {
  }
  cancel.cancel();
  // Far below what the tests' stalls last, and far above what a busy machine needs.
  if (outcome.wait_for(Seconds(10)) == std::future_status::timeout) {
    return ::testing::AssertionFailure() << "it went on after being cancelled";
  }
  return outcome.get();
}

// Runs `action`, which would wait for far longer, with a token that has a short timeout.
template <typename Action>
::testing::AssertionResult times_out(Action&& action) {
  auto outcome = std::async(std::launch::async, [&] {
    return fails([&] { action(Cancel().child(Seconds(0.1))); }, Code::kTimeout);
  });
  if (outcome.wait_for(Seconds(10)) == std::future_status::timeout) {
    return ::testing::AssertionFailure() << "it went on after its timeout";
  }
  return outcome.get();
}

}  // namespace pulse::testing
