add_library(expertd_client
  call.cc client.cc cuda/cuda_caller.cc cuda/driver.cc cuda/relay.cc
  local/local_link.cc local/local_request.cc local/offered_regions.cc local/shared_block.cc
  overload/call_limit.cc servers/throttle.cc pieces.cc
  servers/description.cc servers/directory.cc servers/link.cc servers/loop.cc servers/peer.cc
  servers/pinned_weights.cc servers/placement.cc servers/roster.cc servers/stream.cc)
target_include_directories(expertd_client
  PUBLIC include ${PROJECT_SOURCE_DIR}/net/include ${PROJECT_SOURCE_DIR}/tensor/include)
target_compile_features(expertd_client PUBLIC cxx_std_20)
target_link_libraries(expertd_client PRIVATE expertd_net expertd_proto)
# These also go into the shared library and the Python module.
foreach(target expertd_base expertd_client expertd_net expertd_proto expertd_tensor)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
endforeach()

# What other projects link. It exports the public headers' functions alone, and hides gRPC.
add_library(expertd_shared_client SHARED $<TARGET_OBJECTS:expertd_client>)
add_library(expertd::client ALIAS expertd_shared_client)
target_sources(expertd_shared_client
  PUBLIC FILE_SET HEADERS
  BASE_DIRS include ../net/include ../tensor/include
  FILES include/expertd/client.h include/expertd/cuda_caller.h include/expertd/shared_buffer.h
        ../net/include/expertd/tls_files.h ../tensor/include/expertd/tensor.h)
target_compile_features(expertd_shared_client PUBLIC cxx_std_20)
target_link_libraries(expertd_shared_client PRIVATE expertd_client)
target_link_options(expertd_shared_client PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined)
set_target_properties(expertd_shared_client PROPERTIES
  OUTPUT_NAME expertd_client
  EXPORT_NAME client
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_executable(expertctl
  expertctl/commands.cc expertctl/load.cc expertctl/load_inputs.cc expertctl/load_report.cc
  expertctl/main.cc expertctl/strip.cc)
target_link_libraries(expertctl
  PRIVATE expertd_checkpoint expertd_client expertd_program absl::str_format absl::time)
