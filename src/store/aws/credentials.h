#pragma once

#include "store/aws/sigv4.h"

namespace pulse::aws {

// Finds credentials where AWS's own tools do, and keeps them fresh. Threads may share it.
class CredentialCache {
 public:
  CredentialCache(Environment environment, HttpClient& client)
      : environment_(std::move(environment)), client_(client) {}

  // Throws kDenied if there are none.
  Credentials get(const Cancel& cancel);
  // Reads them again after the server refused `refused`. False if that gave the same ones.
  bool replace(const Credentials& refused, const Cancel& cancel);

 private:
  struct State {
    std::timed_mutex mutex;
    std::optional<Credentials> credentials;
    time_t refresh_at = 0;
  };

  Credentials current(const Credentials* refused, const Cancel& cancel);
  Credentials find(const Cancel& cancel);

  Environment environment_;
  HttpClient& client_;
  std::atomic<bool> ever_found_{false};
  PerProcess<State> state_;
};

}  // namespace pulse::aws
