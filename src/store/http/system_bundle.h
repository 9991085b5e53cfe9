#pragma once

#include <string>

namespace pulse {

// The PEM file of the authorities that this system trusts, or empty if there is none. libcurl knows
// only the path of the system that built it, and a wheel carries libcurl to others.
std::string find_system_ca_bundle();

}  // namespace pulse
