#pragma once

#include "store/store.h"

namespace pulse::python {

// The Store that stands for one written in Python. pulse_rl/_stores has the other half.
std::shared_ptr<Store> open_python_store(const std::string& location);

}  // namespace pulse::python
