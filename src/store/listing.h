#pragma once

#include "store/store.h"

namespace pulse {

// Turns a service's listing into a Store's. It keeps the objects under `root` + `prefix`, each once
// and in order, and takes `root` off their keys. It leaves out what is no key, such as the marker
// that a console makes for a folder.
std::vector<StoredObject> objects_under(const std::string& root, const std::string& prefix,
                                        const std::vector<StoredObject>& listed);

}  // namespace pulse
