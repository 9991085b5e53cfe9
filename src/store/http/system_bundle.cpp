#include "store/http/system_bundle.h"

#include <curl/curl.h>

#include <array>
#include <filesystem>

namespace pulse {

std::string find_system_ca_bundle() {
  const std::array paths{
      curl_version_info(CURLVERSION_NOW)->cainfo,
      "/etc/ssl/certs/ca-certificates.crt",                 // Debian, Ubuntu, Arch
      "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  // Fedora, RHEL, Amazon Linux
      "/etc/pki/tls/certs/ca-bundle.crt",                   // Their older name for it
      "/etc/ssl/ca-bundle.pem",                             // SUSE
      "/etc/ssl/cert.pem",                                  // Alpine
  };
  for (const char* path : paths) {
    std::error_code ignored;
    if (path != nullptr && std::filesystem::is_regular_file(path, ignored)) return path;
  }
  return "";
}

}  // namespace pulse
