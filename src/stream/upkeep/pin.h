#pragma once

#include "stream/history.h"

namespace pulse {

// Throws kNotFound unless the store has all of a route to the version, and no collector has
// announced any of it. Write a pin first, so that one that announces after this will see the pin.
void check_route_survives(History& history, const Manifest& manifest);

// Gives a pin the record `body`, which is about `manifest`, whether or not the pin exists. Readers
// see the old record or the new one, and either can be restored. Throws kNotFound if the version
// cannot be, and then leaves the pin as it was.
void replace_pin(History& history, const Manifest& manifest, const std::string& name,
                 ByteView body);

// Whether this is one of the pins that `replace_pin` sets for the length of a call.
bool is_temporary_pin(std::string_view name);

}  // namespace pulse
