add_library(expertd_net
  address.cc event_loop.cc listener.cc operation_queue.cc tls.cc tls_material.cc unix_socket.cc)
target_include_directories(expertd_net PUBLIC include)
target_link_libraries(expertd_net PUBLIC expertd_base gRPC::grpc++ PRIVATE absl::time OpenSSL::SSL)
