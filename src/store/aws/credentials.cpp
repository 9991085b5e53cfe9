#include "store/aws/credentials.h"

#include <algorithm>

#include "base/fail.h"
#include "store/aws/credential_services.h"
#include "store/aws/profile.h"

namespace pulse::aws {
namespace {

constexpr time_t kRefreshMarginSeconds = 300;
constexpr time_t kRereadSeconds = 300;  // A file's keys state no expiry, but may be rotated.
constexpr time_t kAfterFailureSeconds = 10;
constexpr int kLongestRoleChain = 8;

time_t refresh_time(const Credentials& credentials, time_t now) {
  if (!credentials.expires) return now + kRereadSeconds;
  return std::max(*credentials.expires - kRefreshMarginSeconds,
                  now + (*credentials.expires - now) / 2);
}

std::optional<Credentials> key_pair(Credentials keys, std::string_view place) {
  if (keys.key_id.empty() && keys.secret.empty()) return std::nullopt;
  if (keys.key_id.empty() || keys.secret.empty()) {
    fail(Code::kDenied, "{} has only one of the access key id and the secret access key", place);
  }
  return keys;
}

// One search through the places that may hold credentials.
class Search {
 public:
  Search(const Environment& environment, HttpClient& client, const Cancel& cancel)
      : environment_(environment), client_(client), cancel_(cancel) {}

  std::optional<Credentials> run() {
    if (auto found = from_variables()) return found;
    selected_ = Profile::selected(environment_);
    if (auto found = from_web_identity_variables()) return found;
    if (auto found = from_profile(selected_, 0)) return found;
    if (auto found = from_container()) return found;
    return from_instance();
  }

 private:
  [[nodiscard]] std::optional<Credentials> from_variables() const {
    return key_pair(
        {environment_.get("AWS_ACCESS_KEY_ID"), environment_.get("AWS_SECRET_ACCESS_KEY"),
         environment_.get("AWS_SESSION_TOKEN")},
        "the environment");
  }

  [[nodiscard]] RoleRequest role_request(const std::string& arn, const std::string& session) const {
    const std::string region = configured_region(environment_, selected_);
    return {configured_endpoint(environment_, selected_, "sts")
                .value_or(amazon_endpoint("sts", region)),
            region,
            {{"RoleArn", arn},
             {"RoleSessionName", session.empty() ? "pulse-" + random_hex(4) : session}}};
  }

  std::optional<Credentials> from_web_identity_variables() {
    const std::string token_file = environment_.get("AWS_WEB_IDENTITY_TOKEN_FILE");
    if (token_file.empty()) return std::nullopt;
    const std::string arn = environment_.get("AWS_ROLE_ARN");
    if (arn.empty())
      fail(Code::kDenied, "AWS_WEB_IDENTITY_TOKEN_FILE is set, but AWS_ROLE_ARN is not");
    return with_context("web identity", [&] {
      return assume_role_with_web_identity(
          client_, role_request(arn, environment_.get("AWS_ROLE_SESSION_NAME")), token_file,
          cancel_);
    });
  }

  std::optional<Credentials> from_profile(const Profile& profile, int depth) {
    const std::string place = "the AWS profile " + quote(profile.name);
    const auto keys = [&] {
      return key_pair({profile.get("aws_access_key_id"), profile.get("aws_secret_access_key"),
                       profile.get("aws_session_token")},
                      place);
    };
    // As another role's source, a profile's own keys come before its role.
    if (!profile.get("role_arn").empty() && (depth == 0 || !keys())) {
      return with_context(place, [&] { return from_role(profile, depth); });
    }
    if (auto found = keys()) return found;
    if (const std::string command = profile.get("credential_process"); !command.empty()) {
      return with_context("credential_process of " + place,
                          [&] { return process_credentials(command, cancel_); });
    }
    if (!profile.get("sso_session").empty() || !profile.get("sso_start_url").empty()) {
      fail(Code::kDenied,
           "{} uses single sign-on; use another profile with 'credential_process = aws configure "
           "export-credentials --profile NAME'",
           place);
    }
    return std::nullopt;
  }

  Credentials from_role(const Profile& profile, int depth) {
    RoleRequest role = role_request(profile.get("role_arn"), profile.get("role_session_name"));
    if (const std::string id = profile.get("external_id"); !id.empty())
      role.parameters["ExternalId"] = id;
    if (const std::string seconds = profile.get("duration_seconds"); !seconds.empty()) {
      role.parameters["DurationSeconds"] = seconds;
    }
    if (const std::string file = profile.get("web_identity_token_file"); !file.empty()) {
      return assume_role_with_web_identity(client_, role, file, cancel_);
    }
    if (!profile.get("mfa_serial").empty()) {
      fail(Code::kDenied,
           "its role needs an MFA code; get the credentials through credential_process");
    }
    const std::optional<Credentials> source = source_of_role(profile, depth);
    if (!source)
      fail(Code::kDenied, "neither source_profile nor credential_source gives credentials");
    return assume_role(client_, role, *source, cancel_);
  }

  std::optional<Credentials> source_of_role(const Profile& profile, int depth) {
    if (const std::string name = profile.get("source_profile"); !name.empty()) {
      if (depth == kLongestRoleChain) fail(Code::kDenied, "source_profile leads in a circle");
      return from_profile(Profile::load(environment_, name), depth + 1);
    }
    const std::string source = profile.get("credential_source");
    if (source == "EcsContainer") return from_container();
    if (source == "Ec2InstanceMetadata") return from_instance();
    return std::nullopt;
  }

  std::optional<Credentials> from_container() {
    return with_context("the container's credential service",
                        [&] { return container_credentials(client_, environment_, cancel_); });
  }

  std::optional<Credentials> from_instance() {
    if (environment_.is_true("AWS_EC2_METADATA_DISABLED")) return std::nullopt;
    std::string endpoint = environment_.get("AWS_EC2_METADATA_SERVICE_ENDPOINT");
    if (endpoint.empty()) endpoint = selected_.get("ec2_metadata_service_endpoint");
    if (endpoint.empty()) endpoint = "http://169.254.169.254";
    return with_context("the instance metadata service", [&] {
      return instance_credentials(client_, Url::parse(endpoint, "its address"), cancel_);
    });
  }

  const Environment& environment_;
  HttpClient& client_;
  const Cancel& cancel_;
  Profile selected_;
};

}  // namespace

Credentials CredentialCache::get(const Cancel& cancel) { return current(nullptr, cancel); }

bool CredentialCache::replace(const Credentials& refused, const Cancel& cancel) {
  return current(&refused, cancel) != refused;
}

Credentials CredentialCache::current(const Credentials* refused, const Cancel& cancel) {
  State& state = state_.get();
  std::unique_lock lock(state.mutex, std::defer_lock);
  // ThreadSanitizer cannot see a lock that waits on the steady clock, as try_lock_for's does.
  while (!lock.try_lock_until(std::chrono::system_clock::now() + std::chrono::milliseconds(25))) {
    cancel.check();
  }

  if (refused != nullptr && state.credentials == *refused) state.credentials.reset();
  const time_t now = std::time(nullptr);
  if (state.credentials && now < state.refresh_at) return *state.credentials;
  try {
    state.credentials = find(cancel);
    state.refresh_at = refresh_time(*state.credentials, now);
  } catch (const Error& error) {
    // While the old ones still hold, a failed refresh stops nothing.
    const bool usable = state.credentials && now < state.credentials->expires.value_or(now + 1);
    if (!usable || error.code() == Code::kCancelled) throw;
    state.refresh_at = std::time(nullptr) + kAfterFailureSeconds;
  }
  return *state.credentials;
}

Credentials CredentialCache::find(const Cancel& cancel) {
  std::optional<Credentials> found = Search(environment_, client_, cancel).run();
  if (!found) {
    // Once there were some, their file may be half rewritten or their service briefly away.
    fail(ever_found_ ? Code::kUnavailable : Code::kDenied,
         "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
         "AWS_PROFILE, or read a public bucket through its https:// address");
  }
  ever_found_ = true;
  return *std::move(found);
}

}  // namespace pulse::aws
