add_executable(expertd_bench cell.cc host_stopwatch.cc main.cc)
target_link_libraries(expertd_bench
  PRIVATE expertd_checkpoint expertd_devices expertd_program expertd_reference absl::str_format)
if(EXPERTD_CUDA)
  target_sources(expertd_bench PRIVATE ceilings.cu cuda_stopwatch.cc)
endif()

add_executable(expertd_metrics_cost EXCLUDE_FROM_ALL metrics_cost.cc)
target_link_libraries(expertd_metrics_cost PRIVATE expertd_checkpoint expertd_metrics)
