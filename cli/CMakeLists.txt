find_package(CLI11 REQUIRED)

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.cpp)
add_executable(pulse_cli ${cli_sources})
set_target_properties(pulse_cli PROPERTIES OUTPUT_NAME pulse)
target_include_directories(pulse_cli PRIVATE .)
target_link_libraries(pulse_cli PRIVATE
  pulse_internal CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
pulse_unite_folders(pulse_cli)
