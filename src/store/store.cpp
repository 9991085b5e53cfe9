#include "store/store.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/fail.h"
#include "base/text.h"
#include "store/directory_store.h"
#include "store/http/url.h"
#include "store/key.h"
#include "store/other_stores.h"
#include "store/remote_store.h"

namespace pulse {
namespace {

std::atomic<StoreOpener> other_opener{nullptr};

fs::path folder_of_file_url(std::string_view rest) {
  if (rest.starts_with("localhost/")) rest.remove_prefix(rest.find('/'));
  if (!rest.starts_with('/')) {
    fail(Code::kInvalidArgument,
         "a file:// location needs an absolute path, as in file:///data/run");
  }
  return percent_decode(std::string(rest));
}

}  // namespace

bool is_built_in(std::string_view scheme) {
  constexpr auto kSchemes =
      std::to_array<std::string_view>({"file", "http", "https", "s3", "gs", "hf"});
  return std::find(kSchemes.begin(), kSchemes.end(), scheme) != kSchemes.end();
}

void open_other_stores_with(StoreOpener opener) { other_opener = opener; }

std::shared_ptr<Store> open_store(const std::string& location) {
  if (location.empty()) fail(Code::kInvalidArgument, "the stream's location is empty");
  const size_t mark = location.find(":/");
  if (mark == std::string::npos || location.find('/') < mark) return open_directory_store(location);

  const std::string scheme = lower_case(location.substr(0, mark));
  if (location.compare(mark, 3, "://") != 0) {
    // Python's Path turns s3://bucket into s3:/bucket, which must not become a local folder.
    fail(Code::kInvalidArgument,
         "the location starts with {}, which lacks a slash; for a folder of "
         "that name, put ./ in front",
         quote(scheme + ":/"));
  }
  if (!is_built_in(scheme)) {
    if (const StoreOpener opener = other_opener) return opener(location);
    fail(
        Code::kInvalidArgument,
        "{} locations are not supported; use a folder, s3://, gs://, hf://buckets/, or https:// to "
        "read. A store that is written in Python works only from Python and pulse-rl",
        quote(scheme + "://"));
  }
  if (scheme == "file") return open_directory_store(folder_of_file_url(location.substr(mark + 3)));
  if (scheme.starts_with("http")) return open_http_store(location, Environment::of_process());
  return open_s3_store(location, Environment::of_process());
}

bool honours_create_only(Store& store, const Cancel& cancel) {
  if (!store.create(kProbeKey, view_of(kProbeText), cancel)) return true;
  return !store.create(kProbeKey, view_of(kProbeText), cancel);
}

}  // namespace pulse
