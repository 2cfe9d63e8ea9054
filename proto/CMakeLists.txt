set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# A library with the messages and the service of `name`.proto.
function(add_proto_library target name)
  set(stem ${generated}/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
            --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
            ${name}.proto
    DEPENDS ${name}.proto)
  add_library(${target} ${stem}.pb.cc ${stem}.grpc.pb.cc ${ARGN})
  target_include_directories(${target} SYSTEM PUBLIC ${generated})
  target_link_libraries(${target} PUBLIC expertd_tensor gRPC::grpc++ protobuf::libprotobuf)
endfunction()

add_proto_library(expertd_proto expertd/v1/expertd codec.cc inflate.cc)
target_link_libraries(expertd_proto PRIVATE ZLIB::ZLIB)
add_proto_library(expertd_health_proto grpc/health/v1/health)
add_proto_library(expertd_inference_proto inference/inference)
add_proto_library(expertd_reflection_proto grpc/reflection/v1alpha/reflection)
