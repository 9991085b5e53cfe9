#include "store/http/client.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <array>
#include <cmath>
#include <csignal>
#include <ctime>
#include <filesystem>

#include "base/fail.h"
#include "base/text.h"
#include "store/body_listener.h"
#include "store/http/retry.h"
#include "store/http/system_bundle.h"
#include "store/http/url.h"

namespace pulse {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kErrorDocumentBytes = 64 * kKiB;
constexpr uint64_t kMostReservedBytes = 128 * kMiB;
constexpr size_t kMostHeaders = 256;
constexpr long kBufferBytes = 512 * kKiB;
constexpr int kCancelPollMs = 25;
// CURLOPT_QUICK_EXIT, by its number because the headers before libcurl 7.87 lack the name. With it,
// cancelling does not wait for a stuck name look-up. An older libcurl ignores it, and waits.
constexpr int kQuickExitOption = CURLOPTTYPE_LONG + 322;

long milliseconds(Seconds duration) { return std::lround(std::ceil(duration.count() * 1000)); }

int prepare_socket(void* /*unused*/, curl_socket_t socket, curlsocktype /*unused*/) {
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  // Megabytes queued in the kernel would drain unseen on a slow link, and look like a stall.
  const int unsent_bytes = kBufferBytes;
  ::setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_bytes, sizeof(unsent_bytes));
  return CURL_SOCKOPT_OK;
}

// While it exists, a write to a closed socket in this thread fails and does not kill the process.
// libcurl 7.81 lets OpenSSL write without MSG_NOSIGNAL, and a library must not change how its
// program handles SIGPIPE.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &sigpipe_, &before_);
  }
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;
  ~SigpipeBlock() {
    if (sigismember(&before_, SIGPIPE) == 1) return;
    const timespec no_wait{};
    ::sigtimedwait(&sigpipe_, nullptr, &no_wait);  // Discards the signal, if a write raised it.
    ::pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
  }

 private:
  sigset_t sigpipe_{};
  sigset_t before_{};
};

// One request. It borrows a connection's libcurl handles, and resets them for the next request.
class Transfer {
 public:
  Transfer(CURLM* multi, CURL* easy, const HttpSettings& settings, const HttpRequest& request)
      : multi_(multi), easy_(easy), settings_(settings), request_(request) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    curl_multi_remove_handle(multi_, easy_);
    curl_easy_reset(easy_);
    curl_slist_free_all(header_list_);
  }

  HttpResponse run(const Cancel& cancel) {
    set_connection_options();
    set_request_options();
    curl_multi_add_handle(multi_, easy_);
    const CURLcode result = perform(cancel);
    long status = 0;
    curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &status);
    response_.status = static_cast<int>(status);
    const char* redirect = nullptr;
    curl_easy_getinfo(easy_, CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response_.redirect = redirect;
    if (thrown_) std::rethrow_exception(thrown_);
    // A server may refuse an upload and hang up before it has all been sent.
    const bool refused_early = result == CURLE_SEND_ERROR && status >= 400;
    const bool ended_here = response_.too_long || has_enough_;
    if (result != CURLE_OK && !ended_here && !refused_early) fail_transfer(result);
    return std::move(response_);
  }

 private:
  template <typename Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(easy_, option, value);
  }

  // The option that replaces this one needs libcurl 7.85, and Ubuntu 22.04 has 7.81.
  void restrict_protocols() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    set(CURLOPT_PROTOCOLS, long{CURLPROTO_HTTP | CURLPROTO_HTTPS});
#pragma GCC diagnostic pop
  }

  void set_connection_options() {
    set(CURLOPT_NOSIGNAL, 1L);
    set(static_cast<CURLoption>(kQuickExitOption), 1L);
    set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    restrict_protocols();
    set(CURLOPT_CONNECTTIMEOUT_MS, milliseconds(settings_.connect_timeout));
    set(CURLOPT_TCP_KEEPALIVE, 1L);
    set(CURLOPT_SOCKOPTFUNCTION, prepare_socket);
    set(CURLOPT_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
    if (!settings_.ca_bundle.empty()) {
      // Both options are set, so that the user's certificates replace the system's.
      std::error_code ignored;
      const bool is_folder = std::filesystem::is_directory(settings_.ca_bundle, ignored);
      set(CURLOPT_CAINFO, is_folder ? nullptr : settings_.ca_bundle.c_str());
      set(CURLOPT_CAPATH, is_folder ? settings_.ca_bundle.c_str() : nullptr);
    } else if (!settings_.system_ca_bundle.empty()) {
      set(CURLOPT_CAINFO, settings_.system_ca_bundle.c_str());
    }
    if (request_.bypass_proxy) set(CURLOPT_PROXY, "");
  }

  void set_request_options() {
    set(CURLOPT_URL, request_.url.c_str());
    set(CURLOPT_USERAGENT, "pulse");
    if (request_.method != "GET") set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    if (request_.method == "PUT" || request_.method == "POST") {
      // libcurl does not copy the body. A null pointer would make libcurl read standard input.
      set(CURLOPT_POSTFIELDS, request_.body.empty() ? "" : text_of(request_.body).data());
      set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
    }
    if (request_.time_limit) set(CURLOPT_TIMEOUT_MS, milliseconds(*request_.time_limit));
    Headers headers = request_.headers;
    headers.emplace("expect", "");  // An empty value drops libcurl's own header.
    headers.emplace("content-type", "");
    for (const auto& [name, value] : headers) {
      if (has_control_characters(value)) {
        fail(Code::kInvalidArgument, "the value for the {} header holds a control character", name);
      }
      header_list_ = curl_slist_append(header_list_, fmt::format("{}: {}", name, value).c_str());
    }
    set(CURLOPT_HTTPHEADER, header_list_);
    set(CURLOPT_HEADERFUNCTION, callback<&Transfer::on_header>);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, callback<&Transfer::on_body>);
    set(CURLOPT_WRITEDATA, this);
  }

  template <bool (Transfer::*Handler)(std::string_view)>
  static size_t callback(char* data, size_t /*one*/, size_t size, void* context) {
    auto* transfer = static_cast<Transfer*>(context);
    try {
      return (transfer->*Handler)({data, size}) ? size : 0;
    } catch (const std::exception&) {
      transfer->thrown_ = std::current_exception();  // An exception must not pass through C.
      return 0;
    }
  }

  bool on_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      response_.headers.clear();  // Those of a "100 Continue".
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      response_.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    }
    return response_.headers.size() <= kMostHeaders;
  }

  bool on_body(std::string_view piece) {
    long status = 0;
    curl_easy_getinfo(easy_, CURLINFO_RESPONSE_CODE, &status);
    if (request_.on_body && (status == 200 || status == 206)) {
      BodyListener::notify();
      response_.status = static_cast<int>(status);
      has_enough_ = !request_.on_body(response_, view_of(piece));
      return !has_enough_;
    }
    if (status == 200) BodyListener::notify();
    const uint64_t limit = std::max(request_.max_bytes, kErrorDocumentBytes);
    Bytes& body = response_.body;
    if (body.empty()) {
      const uint64_t announced = parse_decimal(response_.header("content-length")).value_or(0);
      response_.too_long = announced > limit;
      if (!response_.too_long) body.reserve(std::min(announced, kMostReservedBytes));
    }
    const ByteView bytes = view_of(piece);
    body.insert(body.end(), bytes.begin(), bytes.end());
    response_.too_long = response_.too_long || body.size() > limit;
    return !response_.too_long;
  }

  [[nodiscard]] curl_off_t count_of(CURLINFO what) const {
    curl_off_t count = 0;
    curl_easy_getinfo(easy_, what, &count);
    return count;
  }

  CURLcode perform(const Cancel& cancel) {
    curl_off_t moved = 0;
    const Clock::time_point began = Clock::now();
    Clock::time_point last_moved = began;
    for (;;) {
      cancel.check();
      int running = 0;
      if (const CURLMcode code = curl_multi_perform(multi_, &running); code != CURLM_OK) {
        fail(Code::kUnavailable, "{}", curl_multi_strerror(code));
      }
      int queued = 0;
      if (const CURLMsg* done = curl_multi_info_read(multi_, &queued)) return done->data.result;

      const curl_off_t now_moved =
          count_of(CURLINFO_SIZE_UPLOAD_T) + count_of(CURLINFO_SIZE_DOWNLOAD_T);
      const bool connecting = count_of(CURLINFO_PRETRANSFER_TIME_T) == 0;
      if (now_moved != moved) {
        last_moved = Clock::now();
        // Not in the first second, or uploads that are refused at once would count as progress.
        if (!request_.body.empty() && last_moved - began > Seconds(1)) BodyListener::notify();
      }
      moved = now_moved;
      const Seconds limit =
          settings_.stall_timeout + (connecting ? settings_.connect_timeout : Seconds(0));
      if (Clock::now() - last_moved > limit) {
        fail(Code::kUnavailable, "the transfer stalled for {} s", limit.count());
      }
      curl_multi_poll(multi_, nullptr, 0, kCancelPollMs, nullptr);
    }
  }

  [[noreturn]] void fail_transfer(CURLcode result) const {
    const char* reason = error_text_[0] != 0 ? error_text_.data() : curl_easy_strerror(result);
    switch (result) {
      case CURLE_PEER_FAILED_VERIFICATION:
        fail(Code::kDenied,
             "the server's TLS certificate was refused ({}); for a private authority, add it to "
             "the system's, or set AWS_CA_BUNDLE to its PEM file",
             reason);
      case CURLE_SSL_CACERT_BADFILE:
        if (settings_.ca_bundle.empty() && settings_.system_ca_bundle.empty()) {
          fail(Code::kDenied,
               "this system has no CA certificates; install its ca-certificates package, or set "
               "SSL_CERT_FILE to a PEM file of them");
        }
        fail(Code::kDenied, "the CA bundle cannot be read ({})", reason);
      case CURLE_UNSUPPORTED_PROTOCOL:
      case CURLE_URL_MALFORMAT:
        fail(Code::kDenied, "the address or its redirect cannot be followed ({})", reason);
      case CURLE_SSL_CONNECT_ERROR:
        fail(Code::kUnavailable, "the TLS handshake failed ({}); the server may speak only http://",
             reason);
      case CURLE_PARTIAL_FILE:
        fail(Code::kUnavailable, "the reply was cut short ({})", reason);
      default:
        fail(Code::kUnavailable, "{}", reason);
    }
  }

  CURLM* multi_;
  CURL* easy_;
  const HttpSettings& settings_;
  const HttpRequest& request_;
  HttpResponse response_;
  curl_slist* header_list_ = nullptr;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::exception_ptr thrown_;
  bool has_enough_ = false;
};

}  // namespace

std::string HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<Seconds> HttpResponse::clock_lead() const {
  const time_t date = curl_getdate(header("date").c_str(), nullptr);
  if (date < 0) return std::nullopt;
  return Seconds(std::difftime(std::time(nullptr), date));
}

HttpSettings HttpSettings::from(const Environment& environment) {
  const HttpSettings defaults;
  return {seconds_setting(environment, "PULSE_STORE_CONNECT_TIMEOUT", defaults.connect_timeout),
          seconds_setting(environment, "PULSE_STORE_STALL_TIMEOUT", defaults.stall_timeout),
          environment.first_of(
              {"AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
          find_system_ca_bundle()};
}

// The multi handle keeps the socket between requests, and lets a wait be cut into short polls.
struct HttpClient::Connection {
  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi{curl_multi_init(), curl_multi_cleanup};
  std::unique_ptr<CURL, void (*)(CURL*)> easy{curl_easy_init(), curl_easy_cleanup};

  ~Connection() {
    const SigpipeBlock block;  // Closing a TLS connection writes to it.
    easy.reset();
    multi.reset();
  }
};

HttpClient::HttpClient(HttpSettings settings) : settings_(std::move(settings)) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) fail(Code::kIo, "cannot start libcurl: {}", curl_easy_strerror(started));
}

HttpClient::~HttpClient() = default;

std::unique_ptr<HttpClient::Connection> HttpClient::take_connection() {
  IdleConnections& idle = idle_.get();
  const std::lock_guard lock(idle.mutex);
  if (idle.connections.empty()) return std::make_unique<Connection>();
  std::unique_ptr<Connection> connection = std::move(idle.connections.back());
  idle.connections.pop_back();
  return connection;
}

// libcurl is not left to follow redirects, because before 7.83 it sends the authorization header on
// to another port or scheme.
HttpResponse HttpClient::send(const HttpRequest& request, const Cancel& cancel) {
  constexpr int kMostRedirects = 5;
  HttpRequest hop = request;
  bool elsewhere = false;
  for (int redirects = 0;; ++redirects) {
    HttpResponse response = send_once(hop, cancel);
    response.from_elsewhere = elsewhere;
    if (!request.follow_redirects || response.redirect.empty()) return response;
    if (redirects == kMostRedirects) {
      fail(Code::kDenied, "the server redirects more than {} times", kMostRedirects);
    }
    check_redirect(hop.url, response.redirect);
    elsewhere = elsewhere || origin_of(response.redirect) != origin_of(request.url);
    if (elsewhere) hop.headers.erase("authorization");
    hop.url = response.redirect;
  }
}

HttpResponse HttpClient::send_once(const HttpRequest& request, const Cancel& cancel) {
  const SigpipeBlock block;
  std::unique_ptr<Connection> connection = take_connection();
  if (!connection->multi || !connection->easy) fail(Code::kIo, "libcurl cannot make a handle");
  HttpResponse response =
      Transfer(connection->multi.get(), connection->easy.get(), settings_, request).run(cancel);
  IdleConnections& idle = idle_.get();
  const std::lock_guard lock(idle.mutex);
  idle.connections.push_back(std::move(connection));
  return response;
}

}  // namespace pulse
