add_library(expertd_base host_limits.cc shared_memory.cc output_file.cc text.cc)
target_include_directories(expertd_base PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(expertd_base
  PUBLIC absl::cord absl::inlined_vector absl::status absl::statusor absl::strings)

add_library(expertd_program program.cc)
target_link_libraries(expertd_program
  PUBLIC expertd_base absl::flags absl::time
  PRIVATE absl::flags_parse absl::flags_reflection absl::synchronization)
