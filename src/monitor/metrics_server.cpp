#include "monitor/metrics_server.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <list>

#include "base/fail.h"
#include "base/text.h"

namespace pulse {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

File listen_at(const std::string& address) {
  const size_t colon = address.rfind(':');
  if (colon == std::string::npos || colon == 0 || address.find('/') != std::string::npos ||
      !parse_decimal<uint16_t>(address.substr(colon + 1))) {
    fail(Code::kInvalidArgument,
         "{} is neither HOST:PORT, such as 0.0.0.0:9400, nor a file whose name ends in .prom",
         quote(address));
  }
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int fault = ::getaddrinfo(host.c_str(), &address[colon + 1], &wanted, &found))
    fail(Code::kInvalidArgument, "cannot resolve {}: {}", quote(host), ::gai_strerror(fault));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  File listener(::socket(found->ai_family, SOCK_STREAM | kSocketFlags, 0), address);
  const int descriptor = listener.descriptor();
  const int on = 1;
  if (descriptor < 0 || ::setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      ::bind(descriptor, found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(descriptor, SOMAXCONN) != 0) {
    fail_errno("listen on", address);
  }
  return listener;
}

std::string url_of(const File& listener, const std::string& address) {
  sockaddr_storage bound{};
  auto* name = reinterpret_cast<sockaddr*>(&bound);
  socklen_t size = sizeof(bound);
  std::array<char, NI_MAXSERV> port{};
  ::getsockname(listener.descriptor(), name, &size);
  ::getnameinfo(name, size, nullptr, 0, port.data(), port.size(), NI_NUMERICSERV);
  return fmt::format("http://{}:{}/metrics", address.substr(0, address.rfind(':')), port.data());
}

std::string http_reply(std::string_view status, const std::string& body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n{}",
      status, body.size(), body);
}

}  // namespace

struct MetricsServer::Client {
  File socket;
  std::string request;
  std::string unsent;  // Of the reply.
};

MetricsServer::MetricsServer(const std::string& address, std::function<std::string()> page)
    : listener_(listen_at(address)),
      url_(url_of(listener_, address)),
      page_(std::move(page)),
      thread_([this] { serve(); }) {}

// Shutting the socket down wakes the thread, and frees the port even if a forked child has it open.
MetricsServer::~MetricsServer() {
  ::shutdown(listener_.descriptor(), SHUT_RDWR);
  thread_.join();
}

void MetricsServer::serve() const {
  // The oldest makes room for a new one, so clients that say nothing cannot keep a scraper out.
  constexpr size_t kMostClients = 32;
  constexpr std::chrono::milliseconds kPauseAfterFailure{50};
  std::list<Client> clients;
  while (true) {
    std::vector<pollfd> events{{listener_.descriptor(), POLLIN, 0}};
    for (const Client& client : clients) {
      const auto awaited = static_cast<short>(client.unsent.empty() ? POLLIN : POLLOUT);
      events.push_back({client.socket.descriptor(), awaited, 0});
    }
    if (::poll(events.data(), events.size(), -1) < 0) continue;
    if ((events[0].revents & POLLHUP) != 0) return;
    auto event = events.begin();
    clients.remove_if([&](Client& client) { return (++event)->revents != 0 && advance(client); });
    if (events[0].revents == 0) continue;
    const int accepted = ::accept4(listener_.descriptor(), nullptr, nullptr, kSocketFlags);
    if (accepted < 0) {
      std::this_thread::sleep_for(kPauseAfterFailure);  // The process may be out of descriptors.
      continue;
    }
    if (clients.size() == kMostClients) clients.pop_front();
    clients.push_back({File(accepted, url_)});
  }
}

bool MetricsServer::advance(Client& client) const {
  constexpr size_t kLongestRequest = 16 * kKiB;
  const int socket = client.socket.descriptor();
  if (client.unsent.empty()) {
    std::array<char, 4 * kKiB> buffer{};
    const ssize_t received = ::recv(socket, buffer.data(), buffer.size(), 0);
    if (received <= 0) return true;
    client.request.append(buffer.data(), received);
    if (client.request.find("\r\n\r\n") == std::string::npos)
      return client.request.size() > kLongestRequest;
    const bool is_scrape =
        client.request.starts_with("GET /metrics ") || client.request.starts_with("GET /metrics?");
    client.unsent = is_scrape ? http_reply("200 OK", page_())
                              : http_reply("404 Not Found", "only GET /metrics is served\n");
    return false;
  }
  const ssize_t sent = ::send(socket, client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
  if (sent > 0) client.unsent.erase(0, sent);
  if (sent > 0 && !client.unsent.empty()) return false;
  ::shutdown(socket, SHUT_WR);
  return true;
}

}  // namespace pulse
