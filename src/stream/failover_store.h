#pragma once

#include "pulse/observer.h"
#include "stream/access.h"

namespace pulse {

// A read-only store over several places that hold one stream, in order of preference. It asks the
// first that works and is up to date, and goes back to a better one once that has recovered. An
// object that is lost or damaged in one place comes from another. The observer hears of each
// switch.
std::shared_ptr<Store> open_failover_store(std::vector<Stream> places, Observer observer);

}  // namespace pulse
