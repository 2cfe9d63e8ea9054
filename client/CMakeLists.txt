add_library(expertd_client
  call.cc client.cc directory.cc loop.cc peer.cc pieces.cc placement.cc roster.cc stream.cc)
target_include_directories(expertd_client
  PUBLIC include ${PROJECT_SOURCE_DIR}/net/include ${PROJECT_SOURCE_DIR}/tensor/include)
target_compile_features(expertd_client PUBLIC cxx_std_20)
target_link_libraries(expertd_client PRIVATE expertd_net expertd_proto)

add_executable(expertctl
  expertctl/commands.cc expertctl/load.cc expertctl/load_inputs.cc expertctl/load_report.cc
  expertctl/main.cc expertctl/strip.cc)
target_link_libraries(expertctl
  PRIVATE expertd_checkpoint expertd_client expertd_program absl::str_format absl::time)
