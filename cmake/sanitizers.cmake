# Instruments the build with the sanitizers that EXPERTD_SANITIZE names. Any report is fatal.
if(NOT EXPERTD_SANITIZE)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "EXPERTD_SANITIZE needs Clang: use scripts/sanitize")
endif()

set(EXPERTD_CUDA OFF)
add_compile_options(
  -fsanitize=${EXPERTD_SANITIZE} -fno-sanitize-recover=all -gline-tables-only -pthread)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${EXPERTD_SANITIZE})

# OpenMP's loops run on one thread. ThreadSanitizer cannot follow its runtime, and installing
# Clang's would remove that of any other release of Clang.
set(OpenMP_CXX_FLAGS -fopenmp-simd)
set(OpenMP_CXX_LIB_NAMES "")
add_compile_options(${OpenMP_CXX_FLAGS} -Wno-unused-parameter -Wno-unused-variable)

# The precompiled header serves programs and the shared library alike.
add_compile_options(-fPIC)

# Instrumented code is slow to optimise, so it is not optimised, and most of the build's time would
# then go on the libraries' headers.
function(speed_up_sanitized_build)
  file(CONFIGURE OUTPUT headers.cc CONTENT "")
  add_library(expertd_headers OBJECT ${PROJECT_BINARY_DIR}/headers.cc)
  target_compile_definitions(expertd_headers PRIVATE GTEST_HAS_PTHREAD=1)  # As the tests have it.
  target_precompile_headers(expertd_headers PRIVATE
    <absl/status/statusor.h> <absl/strings/str_format.h> <absl/strings/str_join.h> <algorithm>
    <chrono> <filesystem> <future> <gmock/gmock.h> <google/protobuf/message.h> <grpcpp/grpcpp.h>
    <nlohmann/json.hpp> <random>)
  foreach(folder base client kernels model net proto server tensor tests tests/fuzz)
    get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    list(REMOVE_ITEM targets expertd_cpu)
    foreach(target ${targets})
      target_compile_options(${target} PRIVATE -O0)
      target_precompile_headers(${target} REUSE_FROM expertd_headers)
    endforeach()
  endforeach()
  # Unoptimised, the kernels and the conversions would make every call slow.
  target_compile_options(expertd_cpu PRIVATE -O2 -fno-sanitize=all)
  set_source_files_properties(tensor/dtype.cc DIRECTORY tensor PROPERTIES
    COMPILE_OPTIONS
      "-O2;-fno-sanitize-coverage=inline-8bit-counters,pc-table,trace-cmp;-Qunused-arguments"
    SKIP_PRECOMPILE_HEADERS ON)
endfunction()
cmake_language(DEFER CALL speed_up_sanitized_build)
