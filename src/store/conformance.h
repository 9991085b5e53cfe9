#pragma once

#include "store/store.h"

namespace pulse {

// What check_store tests. Gives "RULE: what was seen" for each rule that is broken. It throws only
// if it is cancelled, or if the store cannot take and give back one small object.
std::vector<std::string> broken_rules(Store& first, Store& second, const Cancel& cancel);

}  // namespace pulse
