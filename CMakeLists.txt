cmake_minimum_required(VERSION 3.25)
project(expertd VERSION 0.1.0 LANGUAGES C CXX)

option(EXPERTD_CUDA "Build the CUDA backend, if the CUDA Toolkit is found" ON)
option(EXPERTD_TESTS "Build the tests" ON)
option(EXPERTD_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${EXPERTD_WERROR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Implicit contraction could round the same sum differently in two tile sizes.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
add_compile_definitions(EXPERTD_VERSION="${PROJECT_VERSION}")

# Lets scripts/bundle put the libraries beside the programs. Unlike RUNPATH, the older RPATH also
# covers the libraries' own dependencies.
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib")
add_link_options(LINKER:--disable-new-dtags LINKER:--as-needed)

include(cmake/cuda.cmake)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf MODULE REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(civetweb CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

add_subdirectory(base)
add_subdirectory(tensor)
add_subdirectory(proto)
add_subdirectory(net)
add_subdirectory(kernels)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(bench)
if(EXPERTD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
