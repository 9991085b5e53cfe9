#pragma once

#include <string>

#include "pulse/cancel.h"

namespace pulse::aws {

// What a shell command prints. Its failure throws kUnavailable, with neither the command nor its
// output in the message, since both may hold secrets.
std::string output_of(const std::string& command, const Cancel& cancel);

}  // namespace pulse::aws
