#include "pulse/version.h"

namespace pulse {

std::string_view version() { return PULSE_VERSION; }

}  // namespace pulse
