#pragma once

#include <functional>
#include <thread>

#include "base/file.h"

namespace pulse {

// Answers HTTP requests for /metrics, on a thread of its own.
class MetricsServer {
 public:
  // `address` is HOST:PORT, where port 0 lets the system choose.
  MetricsServer(const std::string& address, std::function<std::string()> page);
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  struct Client;

  void serve() const;
  // Returns whether the connection is finished.
  bool advance(Client& client) const;

  File listener_;
  std::string url_;
  std::function<std::string()> page_;
  std::thread thread_;
};

}  // namespace pulse
