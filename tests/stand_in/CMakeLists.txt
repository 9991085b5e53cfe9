# Not on the loader's path and not called libcuda, so that PyTorch never takes it for the driver.
add_library(cuda_stand_in SHARED EXCLUDE_FROM_ALL driver.cpp kernels.cpp simt.cpp)
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(cuda_stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
target_compile_options(cuda_stand_in PRIVATE
  -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed> 
  -fno-semantic-interposition
  # GCC would take a switch of fibers for a call that keeps the registers it never names.
  $<$<CXX_COMPILER_ID:GNU>:-fno-ipa-ra>
  # It knows no `#pragma unroll`, and the CRC is several times slower as a loop.
  $<$<CXX_COMPILER_ID:GNU>:--param=max-completely-peel-times=64 --param=max-completely-peeled-insns=10000>
  # ThreadSanitizer cannot follow fibers. The stand-in runs one kernel at a time, under a lock.
  -fno-sanitize=thread)
# The kernels are built with ASan too, which would keep a fiber's variables on its thread's stack.
if(PULSE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  target_compile_options(cuda_stand_in PRIVATE -fsanitize-address-use-after-return=never)
endif()
