#pragma once

#include "pulse/cancel.h"

namespace pulse::cli {

// Returns a token that SIGINT and SIGTERM cancel. A second signal, a second or more after the
// first, ends the process at once. Also lets the library map the checkpoints that it compares.
Cancel cancel_on_signals();

}  // namespace pulse::cli
