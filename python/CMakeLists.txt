find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
# ccache makes paths inside the checkout relative, so it would take .venv's nanobind for another one
# when the tests build the wheel elsewhere. Through this link, both builds give it the same name.
if(NB_DIR MATCHES "/\\.venv/" AND DEFINED ENV{CCACHE_BASEDIR})
  file(CREATE_LINK ${NB_DIR} ${CMAKE_CURRENT_BINARY_DIR}/nanobind SYMBOLIC)
  set(NB_DIR ${CMAKE_CURRENT_BINARY_DIR}/nanobind)
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
# `make wheel` asks for the stable ABI, which nanobind has from Python 3.12.
if(SKBUILD_SABI_COMPONENT)
  set(python_abi STABLE_ABI)
endif()
nanobind_add_module(pulse_python ${python_abi} NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(pulse_python PRIVATE pulse_internal)
pulse_unite_folders(pulse_python)
# Other extensions in the process may hold their own copies of the static libraries.
target_link_options(pulse_python PRIVATE LINKER:--exclude-libs,ALL)
foreach(library IN ITEMS nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -w)
  endif()
endforeach()
set_target_properties(pulse_python PROPERTIES OUTPUT_NAME _core)

set(wait_symbol _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE)
add_library(older_libstdcxx OBJECT EXCLUDE_FROM_ALL older_libstdcxx.cpp)
set_target_properties(older_libstdcxx PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(older_libstdcxx PRIVATE PULSE_WAIT_SYMBOL="${wait_symbol}")
target_link_options(older_libstdcxx INTERFACE LINKER:--wrap=${wait_symbol})

if(SKBUILD)
  target_link_libraries(pulse_python PRIVATE older_libstdcxx)
  target_link_libraries(pulse_cli PRIVATE older_libstdcxx)
  install(TARGETS pulse_python LIBRARY DESTINATION pulse_rl COMPONENT wheel)
  install(TARGETS pulse_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
else()
  # Beside the sources, so that PYTHONPATH=python gives the whole package.
  set_target_properties(pulse_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/pulse_rl)
endif()
