#pragma once

#include "calls.h"
#include "convert.h"

namespace pulse::python {

// This folder is the extension pulse_rl._core. Each file binds one topic, and only translates
// between Python and the library. calls.h handles the GIL, Ctrl-C and errors, and convert.h
// converts values.

using namespace nb::literals;

void bind_models(nb::module_& module);
void bind_files(nb::module_& module);
void bind_patches(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_publisher(nb::module_& module);
void bind_readers(nb::module_& module);
void bind_fleet(nb::module_& module);
void bind_host(nb::module_& module);
void bind_outages(nb::module_& module);
void bind_store(nb::module_& module);
void bind_proofs(nb::module_& module);
void bind_loco(nb::module_& module);

}  // namespace pulse::python
