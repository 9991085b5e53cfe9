#include <set>

#include "base/file.h"
#include "pulse/fleet.h"
#include "store/remote_store.h"
#include "stream/access.h"

// A stream may have a name such as lr=1e-6, which is no key, and which `Store::list` leaves out.
namespace pulse {
namespace {

// It follows no links, since a publisher's state folder has one to its stream.
void find_in_folder(const fs::path& root, const fs::path& folder, std::set<std::string>& found,
                    const Cancel& cancel) {
  cancel.check();
  std::error_code error;
  if (folder != root && fs::exists(folder / keys::manifest(0), error)) {
    found.insert(folder.lexically_relative(root));
    return;
  }
  // A folder that cannot be read, such as lost+found, is passed over.
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code gone;
    if (fs::is_directory(entry->symlink_status(gone)))
      find_in_folder(root, entry->path(), found, cancel);
  }
}

std::vector<std::string> paths_in(Store& store, const Cancel& cancel) {
  std::vector<std::string> paths;
  try {
    if (auto* remote = dynamic_cast<RemoteStore*>(&store)) return remote->all_paths(cancel);
    for (const StoredObject& object : store.list("", cancel)) paths.push_back(object.key);
  } catch (const Error& error) {
    if (error.code() != Code::kDenied) throw;
  }
  return paths;
}

}  // namespace

std::vector<std::string> find_streams(const Stream& prefix, const Cancel& cancel) {
  std::set<std::string> found;
  if (const fs::path folder = prefix.describe(); folder.is_absolute()) {
    find_in_folder(folder, folder, found, cancel);
  } else {
    const std::string ending = "/" + keys::manifest(0);
    for (const std::string& path : paths_in(*prefix.access().store, cancel)) {
      if (path.ends_with(ending)) found.insert(path.substr(0, path.size() - ending.size()));
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace pulse
