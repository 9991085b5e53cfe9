#include "store/aws/service_credentials.h"

#include "base/fail.h"
#include "store/aws/credential_services.h"

namespace pulse::aws {
namespace {

// How to tell a service's access keys from AWS's.
struct OwnKeys {
  std::string_view id_prefix;
  std::string_view profile_variable;
  std::string default_profile;
};

// Settings under which configured_credentials finds the service's keys and no others: those of the
// profile that is named, or in the variables, or of the default profile. Empty if there are none.
std::optional<Environment> settings_with(const OwnKeys& keys, const Environment& environment) {
  Environment::Variables variables{{"AWS_EC2_METADATA_DISABLED", "true"}};
  const auto keep = [&](const char* name) { variables[name] = environment.get(name); };
  for (const char* name : {"HOME", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"}) keep(name);
  if (const std::string name = environment.get(keys.profile_variable); !name.empty()) {
    variables["AWS_PROFILE"] = Profile::load(environment, name).name;
  } else if (environment.get("AWS_ACCESS_KEY_ID").starts_with(keys.id_prefix)) {
    keep("AWS_ACCESS_KEY_ID");
    keep("AWS_SECRET_ACCESS_KEY");
  } else if (Profile::find(environment, keys.default_profile)) {
    variables["AWS_PROFILE"] = keys.default_profile;
  } else {
    return std::nullopt;
  }
  return Environment(std::move(variables));
}

CredentialProvider hub_credentials(const Environment& environment, HttpClient& client) {
  const auto settings = settings_with({"HFAK", "PULSE_HF_PROFILE", "hf"}, environment);
  if (!settings) {
    fail(Code::kDenied,
         "a Hugging Face bucket needs S3 credentials, which HF_TOKEN cannot replace; choose "
         "\"Generate S3 credentials\" on a token in the Hub's settings, and put them in "
         "AWS_ACCESS_KEY_ID (HFAK...) and AWS_SECRET_ACCESS_KEY, or in the AWS profile 'hf'");
  }
  return configured_credentials(*settings, client);
}

CredentialProvider token_from(std::string command, std::string context) {
  return [command = std::move(command), context = std::move(context)](const Cancel& cancel) {
    return with_context(context, [&] { return token_credentials(command, cancel); });
  };
}

CredentialProvider google_credentials(const Environment& environment, HttpClient& client) {
  constexpr const char* kCommandVariable = "PULSE_GCS_TOKEN_COMMAND";
  if (const std::string command = environment.get(kCommandVariable); !command.empty()) {
    return token_from(command, kCommandVariable);
  }
  if (const auto settings = settings_with({"GOOG", "PULSE_GCS_PROFILE", "gcs"}, environment)) {
    return configured_credentials(*settings, client);
  }
  // gcloud looks where Google's libraries do: a key file, a login, and the machine's own account.
  return token_from("gcloud auth application-default print-access-token",
                    "gs:// needs `gcloud auth application-default login`, PULSE_GCS_TOKEN_COMMAND "
                    "or an HMAC key, and gcloud gave no token");
}

}  // namespace

CredentialProvider credentials_for(Service service, const Environment& environment,
                                   HttpClient& client) {
  if (service == Service::kHub) return hub_credentials(environment, client);
  if (service == Service::kGoogle) return google_credentials(environment, client);
  return configured_credentials(environment, client);
}

}  // namespace pulse::aws
