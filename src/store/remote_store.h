#pragma once

#include "store/http/client.h"
#include "store/store.h"

namespace pulse {

// A store that is reached over HTTP.
class RemoteStore : public Store {
 public:
  // The reply to one unsigned GET that caches may answer, for `doctor` to read its headers.
  virtual HttpResponse get_unsigned(const std::string& key, const Cancel& cancel) = 0;
  // The path of every object. Unlike `list`, it includes those that cannot be keys.
  virtual std::vector<std::string> all_paths(const Cancel& cancel) = 0;
};

std::shared_ptr<RemoteStore> open_http_store(const std::string& location,
                                             const Environment& environment);
// For s3://, and for gs:// and hf://, whose services speak the same protocol.
std::shared_ptr<RemoteStore> open_s3_store(const std::string& location,
                                           const Environment& environment);

}  // namespace pulse
