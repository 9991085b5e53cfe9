#pragma once

#include "store/aws/sigv4.h"

// The programs and servers that hand out temporary credentials. Each call makes one attempt.
namespace pulse::aws {

// Runs a credential_process. Errors quote neither it nor its output, which may hold secrets.
Credentials process_credentials(const std::string& command, const Cancel& cancel);

// Runs a command that prints an OAuth access token. Any failure throws kDenied.
Credentials token_credentials(const std::string& command, const Cancel& cancel);

struct RoleRequest {
  Url endpoint;
  std::string region;
  Query parameters;  // RoleArn, RoleSessionName and so on.
};
Credentials assume_role(HttpClient& client, const RoleRequest& role, const Credentials& source,
                        const Cancel& cancel);
Credentials assume_role_with_web_identity(HttpClient& client, const RoleRequest& role,
                                          const std::string& token_file, const Cancel& cancel);

// Whether a container's token may be sent there: over TLS, to this machine, or to ECS's or EKS's
// agent.
bool is_container_agent(const Url& url);
// Empty unless the environment names a container's agent.
std::optional<Credentials> container_credentials(HttpClient& client, const Environment& environment,
                                                 const Cancel& cancel);

// Empty if no metadata service answers at `endpoint`, or the instance has no role. With
// `needs_token`, there is no fallback to IMDSv1, which has no tokens.
std::optional<Credentials> instance_credentials(HttpClient& client, const Url& endpoint,
                                                bool needs_token, const Cancel& cancel);

// From a directory bucket's answer to CreateSession.
Credentials session_credentials(std::string_view answer);

}  // namespace pulse::aws
