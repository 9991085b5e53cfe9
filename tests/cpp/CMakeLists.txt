find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# The store tests run with an S3 server and the mocks up.
set(store_launcher ${CMAKE_COMMAND} -E chdir ${PROJECT_SOURCE_DIR}/tests ${Python3_EXECUTABLE} -m servers)

# One test program a layer, from every source file in that layer's folder.
foreach(layer IN ITEMS base tensor codec patch store stream)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  if(sources)
    add_executable(${layer}_test ${sources})
    target_include_directories(${layer}_test PRIVATE .)
    target_compile_definitions(${layer}_test PRIVATE PULSE_TESTS_DIR="${PROJECT_SOURCE_DIR}/tests")
    target_link_libraries(${layer}_test PRIVATE pulse_internal GTest::gmock GTest::gtest_main rapidcheck)
    add_test(NAME ${layer} COMMAND ${${layer}_launcher} $<TARGET_FILE:${layer}_test>)
    set_tests_properties(${layer} PROPERTIES ENVIRONMENT AWS_EC2_METADATA_DISABLED=true)
  endif()
endforeach()
