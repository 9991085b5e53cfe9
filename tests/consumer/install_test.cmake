# Installs PULSE into a scratch prefix, then builds and runs this folder's project against it.
if(PULSE_SANITIZE OR PULSE_FUZZ)
  return()
endif()
set(scratch ${PROJECT_BINARY_DIR}/consumer)

add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${scratch}/prefix)
add_test(NAME consumer COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${CMAKE_CURRENT_LIST_DIR} ${scratch}/build --build-generator ${CMAKE_GENERATOR}
  --build-options -Dpulse_ROOT=${scratch}/prefix -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                  "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}"
  --test-command consumer)
add_test(NAME uninstall COMMAND ${CMAKE_COMMAND} -E rm -r ${scratch})
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(consumer PROPERTIES FIXTURES_REQUIRED installed)
set_tests_properties(uninstall PROPERTIES FIXTURES_CLEANUP installed)
