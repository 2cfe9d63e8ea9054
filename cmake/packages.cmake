# Finds the libraries that the client needs, and those of the server if it is built.
find_package(absl CONFIG QUIET)
find_package(Protobuf MODULE QUIET)
find_package(gRPC CONFIG QUIET)
find_package(nlohmann_json CONFIG QUIET)
find_package(OpenSSL 3 QUIET)
find_package(OpenMP QUIET COMPONENTS CXX)
find_package(PkgConfig QUIET)
find_package(ZLIB QUIET)
pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash)
# Those who build through pip see only the end of the output, so one message names the cure.
foreach(target absl::status protobuf::protoc gRPC::grpc++ gRPC::grpc_cpp_plugin
               nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX OpenSSL::SSL PkgConfig::xxhash
               ZLIB::ZLIB)
  if(NOT TARGET ${target})
    message(FATAL_ERROR
      "expertd: ${target} was not found. On Debian or Ubuntu, the client's build needs:\n"
      "  apt-get install libgrpc++-dev libprotobuf-dev libssl-dev libxxhash-dev "
      "nlohmann-json3-dev pkg-config protobuf-compiler-grpc python3-dev")
  endif()
endforeach()

if(EXPERTD_SERVER)
  find_package(hwy CONFIG REQUIRED)
  find_package(prometheus-cpp CONFIG REQUIRED)
  find_package(spdlog CONFIG REQUIRED)
endif()
