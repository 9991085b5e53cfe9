file(GLOB codec_bench_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(codec_bench ${codec_bench_sources})
target_include_directories(codec_bench PRIVATE cpp)
target_link_libraries(codec_bench PRIVATE pulse_internal)
pulse_unite_folders(codec_bench)
# `make bench` asks for it by name, and a test runs it.
if(NOT PULSE_TESTS)
  set_target_properties(codec_bench PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
