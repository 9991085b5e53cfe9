#include "pulse/version.h"
#include "topics.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro declares the parameter.
NB_MODULE(_core, module) {
  using namespace pulse::python;
  // A daemon thread or a forked child may hold objects to the end.
  nb::set_leak_warnings(false);
  module.def("version", &pulse::version);
  module.def("simd_target", &pulse::simd_target, "The instruction set that the kernels run on.");
  bind_calls(module);
  bind_models(module);
  bind_files(module);
  bind_patches(module);
  bind_streams(module);
  bind_publisher(module);
  bind_readers(module);
  bind_fleet(module);
  bind_host(module);
  bind_outages(module);
  bind_store(module);
  bind_proofs(module);
  bind_loco(module);
}
