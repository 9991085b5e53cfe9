#pragma once

#include "store/store.h"

// How a language binding adds its stores to open_store.
namespace pulse {

// Whether open_store serves this scheme itself. `scheme` is in lower case.
bool is_built_in(std::string_view scheme);

// Gets every location whose scheme is not built in, on any thread. It throws kInvalidArgument for
// one that it does not know either.
using StoreOpener = std::shared_ptr<Store> (*)(const std::string& location);
void open_other_stores_with(StoreOpener opener);

}  // namespace pulse
