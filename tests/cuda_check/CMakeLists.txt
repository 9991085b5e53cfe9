add_executable(cuda_check EXCLUDE_FROM_ALL main.cpp)
target_link_libraries(cuda_check PRIVATE pulse_internal)
target_compile_definitions(cuda_check PRIVATE PULSE_STAND_IN="$<TARGET_FILE_NAME:cuda_stand_in>")
add_dependencies(cuda_check cuda_stand_in)
