// The standard reflection service. gRPC's own takes a thread for each stream, and parses and echoes
// a message of any size.
#pragma once

#include <string>
#include <vector>

#include "grpc/reflection/v1alpha/reflection.grpc.pb.h"
#include "server/rpc/dispatcher.h"

namespace expertd {

class ReflectionService final
    : public grpc::reflection::v1alpha::ServerReflection::WithRawMethod_ServerReflectionInfo<
          grpc::reflection::v1alpha::ServerReflection::Service> {
 public:
  // The full names of the port's other services.
  explicit ReflectionService(std::vector<std::string> services);

  void AcceptCalls(Dispatcher& dispatcher);

 private:
  class StreamCall;

  std::vector<std::string> services_;
};

}  // namespace expertd
