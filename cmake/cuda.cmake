# Enables CUDA for Hopper, or turns EXPERTD_CUDA off and says why.
if(EXPERTD_CUDA)
  find_package(CUDAToolkit 13.0 QUIET)
  if(NOT CUDAToolkit_FOUND)
    message(NOTICE "expertd: no CUDA Toolkit 13 was found, so this build runs on the CPU only")
    set(EXPERTD_CUDA OFF)
  endif()
endif()

if(EXPERTD_CUDA)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  # Without "-real" nvcc also emits plain sm_90 PTX, which has no wgmma.
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  # nvcc 13 goes no further than C++20 and GCC 15. That holds for all headers that .cu files include.
  set(CMAKE_CUDA_STANDARD 20)
  if(NOT DEFINED ENV{CUDAHOSTCXX})
    find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 REQUIRED)
  endif()
  # Another toolkit may allocate registers differently, which must not break a user's build.
  if(EXPERTD_WERROR)
    set(CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/cmake/strict-nvcc)
  endif()
  enable_language(CUDA)
  # Or programs would be linked with that older GCC's standard library.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX /gcc/)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;-lineinfo;--compress-mode=size>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
endif()
