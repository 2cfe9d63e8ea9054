cmake_minimum_required(VERSION 4.4)
project(expertd VERSION 0.2.0 LANGUAGES C CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR
    "expertd needs GCC 16, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CXX.")
endif()

option(EXPERTD_SERVER "Build the server, and not only the client" ${PROJECT_IS_TOP_LEVEL})
option(EXPERTD_PYTHON "Build the Python package" OFF)
option(EXPERTD_CUDA "Build the CUDA backend, if the CUDA Toolkit is found" ON)
option(EXPERTD_TESTS "Build the tests, which need the server" ON)
option(EXPERTD_WERROR "Treat compiler warnings as errors" OFF)
set(EXPERTD_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${EXPERTD_WERROR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Implicit contraction could round the same sum differently in two tile sizes.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror=switch;-Wno-missing-field-initializers;-ffp-contract=off>")
# Debian's Abseil includes <ciso646>, which has a #warning.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-cpp>)
add_compile_definitions(EXPERTD_VERSION="${PROJECT_VERSION}")

include(GNUInstallDirs)
if(NOT SKBUILD)
  # Lets scripts/bundle put the libraries beside the programs. Unlike RUNPATH, the older RPATH also
  # covers the libraries' own dependencies.
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
endif()
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# Otherwise CMake pads the RPATH with colons, and an empty entry stands for the working directory.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_link_options(LINKER:--disable-new-dtags LINKER:--as-needed)

include(cmake/sanitizers.cmake)
include(cmake/packages.cmake)
add_subdirectory(base)
add_subdirectory(tensor)
add_subdirectory(proto)
add_subdirectory(net)
add_subdirectory(model)
add_subdirectory(client)
if(EXPERTD_PYTHON)
  add_subdirectory(client/python)
endif()
if(EXPERTD_SERVER)
  include(cmake/cuda.cmake)
  add_subdirectory(kernels)
  add_subdirectory(server)
  add_subdirectory(bench)
  if(EXPERTD_TESTS)
    enable_testing()
    add_subdirectory(tests)
  endif()
endif()
include(cmake/install.cmake)
