# With PULSE_UNITY, compiles each folder of the target as one unit, which reads its headers once.
function(pulse_unite_folders target)
  if(NOT PULSE_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    # Highway's files include themselves, once for each instruction set.
    file(STRINGS ${source} includes_itself REGEX HWY_TARGET_INCLUDE LIMIT_COUNT 1)
    if(NOT includes_itself)
      cmake_path(GET source PARENT_PATH folder)
      file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# GCC would take each included file for a header, and object to its anonymous namespace.
# clang-tidy forbids those in real headers.
if(PULSE_UNITY AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wno-subobject-linkage)
endif()
# A unit includes its files by their full paths. OpenSSL's macros would put those into the code,
# which ccache could then not share with a build elsewhere.
if(PULSE_UNITY)
  add_compile_definitions(OPENSSL_NO_FILENAMES)
endif()
