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
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/cmake/strict-nvcc)
  enable_language(CUDA)
  # Debian 12's CMake 3.25.1 does not know this flag yet.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false;-lineinfo;--compress-mode=size>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>")
endif()
