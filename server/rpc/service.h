// The service expertd.v1.Experts.
#pragma once

#include "expertd/v1/expertd.grpc.pb.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/request_path.h"

namespace expertd {

// Forward and ForwardStream are asynchronous and take raw bytes. Describe runs on gRPC's threads.
class ExpertsService final : public v1::Experts::WithRawMethod_Forward<
                                 v1::Experts::WithRawMethod_ForwardStream<v1::Experts::Service>> {
 public:
  // `path` must outlive the service.
  explicit ExpertsService(RequestPath& path) : path_(path) {}

  grpc::Status Describe(grpc::ServerContext* context, const v1::DescribeRequest* request,
                        v1::DescribeResponse* response) override;

  void AcceptCalls(Dispatcher& dispatcher);

 private:
  class ForwardCall;
  class StreamCall;

  RequestPath& path_;
};

}  // namespace expertd
