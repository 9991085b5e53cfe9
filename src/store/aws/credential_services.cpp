#include "store/aws/credential_services.h"

#include <arpa/inet.h>

#include <nlohmann/json.hpp>
#include <pugixml.hpp>

#include "base/fail.h"
#include "base/file.h"
#include "base/sha256.h"
#include "base/shell_command.h"
#include "base/text.h"
#include "store/http/reply.h"

namespace pulse::aws {
namespace {

// Reads 2030-01-02T03:04:05Z, with or without a fraction, and with an offset in place of the Z.
time_t parse_expiry(const std::string& text) {
  std::tm fields{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields);
  if (rest == nullptr) rest = ::strptime(text.c_str(), "%Y-%m-%d %H:%M:%S", &fields);
  if (rest != nullptr) rest += std::strspn(rest, ".0123456789");
  if (rest != nullptr && *rest != 0) rest = ::strptime(rest, "%z", &fields);
  if (rest == nullptr || *rest != 0) fail(Code::kDenied, "its Expiration is not an ISO 8601 time");
  const long offset = fields.tm_gmtoff;
  return ::timegm(&fields) - offset;
}

template <typename Field>
Credentials credentials_from(Field&& field) {
  Credentials credentials{field("AccessKeyId"), field("SecretAccessKey"), field("SessionToken")};
  if (credentials.session_token.empty()) credentials.session_token = field("Token");
  if (credentials.key_id.empty() || credentials.secret.empty()) {
    fail(Code::kDenied, "its answer lacks AccessKeyId or SecretAccessKey");
  }
  if (const std::string expiry = field("Expiration"); !expiry.empty())
    credentials.expires = parse_expiry(expiry);
  return credentials;
}

Credentials credentials_from_json(std::string_view text) {
  // Without exceptions, because the parser's messages quote their input.
  const auto json = nlohmann::json::parse(text, nullptr, false);
  if (!json.is_object()) fail(Code::kDenied, "its answer is not a JSON object");
  if (json.contains("Version") && json["Version"] != 1) {
    fail(Code::kDenied, "its answer has a Version other than 1");
  }
  return credentials_from([&](const char* name) {
    return json.contains(name) && json[name].is_string() ? json[name].get<std::string>() : "";
  });
}

// Without the byte order mark and line end that an editor adds.
std::string bare_token(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  return std::string(trimmed(text));
}

std::string read_token(const std::string& path) {
  const std::optional<Bytes> bytes = read_file(path, kMiB);
  if (!bytes) fail(Code::kDenied, "the token file {} does not exist", quote(path));
  return bare_token(text_of(*bytes));
}

std::string body_of(const HttpResponse& response, std::string_view secret) {
  if (response.status == 200) return std::string(text_of(response.body));
  ServiceError error = service_error(response);
  error.message = without_secret(error.message, secret);
  fail_reply(response, error);
}

Credentials credentials_from_xml(const pugi::xml_node& result) {
  const pugi::xml_node fields = result.child("Credentials");
  if (fields.empty()) fail(Code::kUnavailable, "its answer holds no credentials");
  return credentials_from(
      [&](const char* name) { return std::string(trimmed(fields.child_value(name))); });
}

// Empty if no reply comes.
std::optional<HttpResponse> reply_to(HttpClient& client, const HttpRequest& request,
                                     const Cancel& cancel) {
  try {
    return client.send(request, cancel);
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable) throw;
    return std::nullopt;
  }
}

// Signs the call with `signer`, if it is given. `secret` is removed from error messages.
Credentials call_sts(HttpClient& client, const RoleRequest& role, const std::string& action,
                     Query parameters, const Credentials* signer, std::string_view secret,
                     const Cancel& cancel) {
  parameters.insert(role.parameters.begin(), role.parameters.end());
  parameters.insert({{"Action", action}, {"Version", "2011-06-15"}});
  const std::string form = encode_query(parameters);
  HttpRequest request{"POST",
                      role.endpoint.text() + "/",
                      {{"content-type", "application/x-www-form-urlencoded"}},
                      view_of(form)};
  if (signer != nullptr) {
    sign(request, role.endpoint, {}, *signer,
         {"sts", role.region, to_hex(sha256(request.body)), std::time(nullptr)});
  }
  const std::string answer = body_of(client.send(request, cancel), secret);
  pugi::xml_document document;
  document.load_buffer(answer.data(), answer.size());
  return credentials_from_xml(document.document_element().child((action + "Result").c_str()));
}

// What a command prints. `failure` is the code to throw if it exits with an error.
std::string output_of(const std::string& command, bool may_prompt, Code failure,
                      const Cancel& cancel) {
  constexpr Seconds kTimeLimit{120};  // Enough for a person to answer a prompt.
  constexpr int kShellCannotExecute = 126;
  constexpr int kShellCannotFind = 127;
  using Kind = CommandResult::Kind;

  std::string output;
  const auto keep = [&output](std::string_view piece) {
    output += piece;
    if (output.size() > kMiB) fail(Code::kDenied, "it printed more than 1 MiB");
  };
  const CommandResult result = run_shell_command(
      {.text = command, .time_limit = kTimeLimit, .may_prompt = may_prompt, .on_output = keep},
      cancel);
  // Without a status, the output shows whether it worked.
  if (result.succeeded() || result.kind == Kind::kStatusLost) return output;
  if (result.kind == Kind::kTimedOut) {
    fail(Code::kDenied, "it did not finish in {} s", kTimeLimit.count());
  }
  if (result.kind == Kind::kExited &&
      (result.number == kShellCannotExecute || result.number == kShellCannotFind)) {
    fail(Code::kDenied, "its program was not found, or is not executable");
  }
  fail(failure, "it {}", result.text());
}

}  // namespace

Credentials process_credentials(const std::string& command, const Cancel& cancel) {
  return credentials_from_json(output_of(command, true, Code::kUnavailable, cancel));
}

Credentials token_credentials(const std::string& command, const Cancel& cancel) {
  const std::string output = output_of(command, false, Code::kDenied, cancel);
  const std::string token = bare_token(output);
  // The characters of RFC 6750. Anything else is a message or a whole key file, and is not sent.
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789-._~+/=";
  if (token.empty() || lower_case(token).find_first_not_of(kLetters) != std::string::npos) {
    fail(Code::kDenied, "it must print an access token, and nothing else");
  }
  return {.access_token = token};
}

Credentials assume_role(HttpClient& client, const RoleRequest& role, const Credentials& source,
                        const Cancel& cancel) {
  return call_sts(client, role, "AssumeRole", {}, &source, source.session_token, cancel);
}

Credentials assume_role_with_web_identity(HttpClient& client, const RoleRequest& role,
                                          const std::string& token_file, const Cancel& cancel) {
  const std::string token = read_token(token_file);
  return call_sts(client, role, "AssumeRoleWithWebIdentity", {{"WebIdentityToken", token}}, nullptr,
                  token, cancel);
}

bool is_container_agent(const Url& url) {
  in_addr address{};
  const bool loopback =
      ::inet_pton(AF_INET, url.host.c_str(), &address) == 1 && url.host.starts_with("127.");
  return url.scheme == "https" || loopback || url.host == "localhost" || url.host == "[::1]" ||
         url.host == "169.254.170.2" || url.host == "169.254.170.23" ||
         url.host == "[fd00:ec2::23]";
}

std::optional<Credentials> container_credentials(HttpClient& client, const Environment& environment,
                                                 const Cancel& cancel) {
  const std::string relative = environment.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  const std::string url = relative.empty() ? environment.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")
                                           : "http://169.254.170.2" + relative;
  if (url.empty()) return std::nullopt;
  if (!is_container_agent(Url::parse(url.substr(0, url.find('?')), "its address"))) {
    fail(Code::kDenied,
         "its address must use https, or be on this machine or the container's agent");
  }
  const std::string token_file = environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  const std::string token = token_file.empty()
                                ? environment.get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
                                : read_token(token_file);
  const HttpRequest request{.url = url,
                            .headers = {{"authorization", token}},
                            .time_limit = Seconds(5),
                            .bypass_proxy = true};
  return credentials_from_json(body_of(client.send(request, cancel), token));
}

std::optional<Credentials> instance_credentials(HttpClient& client, const Url& endpoint,
                                                bool needs_token, const Cancel& cancel) {
  HttpRequest request{.method = "PUT",
                      .url = endpoint.text() + "/latest/api/token",
                      .headers = {{"x-aws-ec2-metadata-token-ttl-seconds", "300"}},
                      .time_limit = Seconds(2),
                      .bypass_proxy = true};
  // This may fail and the rest still work: IMDSv1 has no tokens, and the instance's hop limit may
  // keep the reply from reaching a container.
  const std::optional<HttpResponse> session = reply_to(client, request, cancel);
  const std::string token(session && session->status == 200 ? trimmed(text_of(session->body)) : "");
  if (token.empty() && needs_token) return std::nullopt;
  request.method = "GET";
  request.url = endpoint.text() + "/latest/meta-data/iam/security-credentials/";
  request.headers = {{"x-aws-ec2-metadata-token", token}};
  const std::optional<HttpResponse> roles =
      session ? client.send(request, cancel) : reply_to(client, request, cancel);
  if (!roles) return std::nullopt;
  if (roles->status == 401 && token.empty()) {
    if (session) fail_reply(*session, {});
    fail(Code::kDenied,
         "it demands a token, and none arrived; for a container, raise the instance's "
         "HttpPutResponseHopLimit to 2");
  }
  if (roles->status >= 400 && roles->status <= 405) return std::nullopt;
  request.url += percent_encode(trimmed(body_of(*roles, token)), "+=,@");
  return credentials_from_json(body_of(client.send(request, cancel), token));
}

Credentials session_credentials(std::string_view answer) {
  pugi::xml_document document;
  document.load_buffer(answer.data(), answer.size());
  return credentials_from_xml(document.document_element());
}

}  // namespace pulse::aws
