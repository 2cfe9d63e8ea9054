add_library(expertd_backend backend.cc layer_spec.cc weight_source.cc)
target_link_libraries(expertd_backend PUBLIC expertd_tensor PRIVATE absl::str_format OpenMP::OpenMP_CXX)

add_library(expertd_reference reference/compare.cc reference/reference.cc)
target_link_libraries(expertd_reference PUBLIC expertd_backend PRIVATE OpenMP::OpenMP_CXX)

add_library(expertd_cpu cpu/cpu_backend.cc cpu/packed_matrix.cc cpu/panels.cc cpu/routing.cc)
target_link_libraries(expertd_cpu PUBLIC expertd_backend PRIVATE hwy::hwy OpenMP::OpenMP_CXX)

add_library(expertd_devices devices.cc)
target_link_libraries(expertd_devices PUBLIC expertd_cpu)

if(EXPERTD_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(expertd_devices PUBLIC expertd_cuda)
endif()
