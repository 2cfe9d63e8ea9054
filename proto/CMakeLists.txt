set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(stem ${generated}/expertd/v1/expertd)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
          --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          expertd/v1/expertd.proto
  DEPENDS expertd/v1/expertd.proto)

add_library(expertd_proto codec.cc ${stem}.pb.cc ${stem}.grpc.pb.cc)
target_include_directories(expertd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(expertd_proto PUBLIC expertd_tensor gRPC::grpc++ protobuf::libprotobuf)
