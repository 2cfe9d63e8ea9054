add_library(expertd_backend backend.cc)
target_link_libraries(expertd_backend PUBLIC expertd_model PRIVATE absl::str_format)

add_library(expertd_reference reference/compare.cc reference/experts.cc reference/router.cc)
target_link_libraries(expertd_reference PUBLIC expertd_backend)

add_library(expertd_cpu
  cpu/cpu_backend.cc cpu/gemm.cc cpu/packed_matrix.cc cpu/panels.cc cpu/routing.cc)
target_link_libraries(expertd_cpu PUBLIC expertd_backend PRIVATE hwy::hwy)

add_library(expertd_devices devices/devices.cc)
target_link_libraries(expertd_devices PUBLIC expertd_cpu)

if(EXPERTD_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(expertd_devices PUBLIC expertd_cuda)
endif()
