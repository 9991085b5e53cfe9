#include "store/store.h"

#include "base/fail.h"
#include "store/directory_store.h"

namespace pulse {

std::shared_ptr<Store> open_store(const std::string& location) {
  if (location.empty()) fail(Code::kInvalidArgument, "the stream's location is empty");
  if (location.starts_with("file://")) return open_directory_store(location.substr(7));
  if (location.find("://") == std::string::npos) return open_directory_store(location);
  fail(Code::kUnsupported, "only folders can hold a stream");
}

bool honours_create_only(Store& store, const Cancel& cancel) {
  const ByteView body =
      view_of("PULSE checks with this object that a key can be created only once.\n");
  return !store.create("probe", body, cancel) || !store.create("probe", body, cancel);
}

}  // namespace pulse
