#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "base/bytes.h"
#include "base/per_process.h"
#include "pulse/cancel.h"
#include "store/environment.h"

// src/store/http holds what the S3 and HTTP stores share. HttpClient makes one request with
// libcurl, reply.h says what a reply means, retry.h repeats a request that failed, url.h parses
// addresses, and file_fetcher.h downloads files that are not in a store.
namespace pulse {

// Names are in lower case.
using Headers = std::map<std::string, std::string, std::less<>>;

struct HttpResponse;

struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Headers headers;
  ByteView body;
  uint64_t max_bytes =
      0;  // Limits the reply's body, but never to less than 64 KiB, for error pages.
  std::optional<Seconds> time_limit;
  // The authorization header is dropped at the first redirect to another scheme, host or port.
  bool follow_redirects = false;
  bool bypass_proxy = false;
  // If set, it gets the body of a 200 or 206 in pieces, and the reply keeps none. It may throw, or
  // return false to end the transfer.
  std::function<bool(const HttpResponse&, ByteView)> on_body;
};

struct HttpResponse {
  int status = 0;
  Headers headers;
  Bytes body;
  bool too_long = false;        // The body passed max_bytes, and only its start is here.
  std::string redirect;         // The whole address of a redirect that was not followed.
  bool from_elsewhere = false;  // A redirect was followed to another scheme, host or port.

  // Empty if absent.
  [[nodiscard]] std::string header(std::string_view name) const;
  // How far this machine's clock is ahead of the reply's Date.
  [[nodiscard]] std::optional<Seconds> clock_lead() const;
};

struct HttpSettings {
  Seconds connect_timeout{10};
  Seconds stall_timeout{30};  // With no byte moving in either direction.
  std::string ca_bundle;      // A PEM file or a folder. Empty for the system's.
  std::string system_ca_bundle;

  static HttpSettings from(const Environment& environment);
};

// Sends requests over a pool of kept connections. Threads may share it, and it survives fork.
class HttpClient {
 public:
  explicit HttpClient(HttpSettings settings);
  ~HttpClient();

  // One attempt. Any status is returned. A broken transfer throws kUnavailable, and a certificate
  // that cannot be verified kDenied.
  HttpResponse send(const HttpRequest& request, const Cancel& cancel);

 private:
  struct Connection;
  struct IdleConnections {
    std::mutex mutex;
    std::vector<std::unique_ptr<Connection>> connections;
  };

  std::unique_ptr<Connection> take_connection();
  HttpResponse send_once(const HttpRequest& request, const Cancel& cancel);

  HttpSettings settings_;
  PerProcess<IdleConnections> idle_;
};

}  // namespace pulse
