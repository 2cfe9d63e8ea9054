// The service expertd.v1.Experts.
#pragma once

#include "expertd/v1/expertd.grpc.pb.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/request_path.h"

namespace expertd {

class ExpertsService final
    : public v1::Experts::WithRawMethod_Describe<v1::Experts::WithRawMethod_Forward<
          v1::Experts::WithRawMethod_ForwardStream<v1::Experts::Service>>> {
 public:
  // `path` must outlive the service.
  explicit ExpertsService(RequestPath& path) : path_(path) {}

  ExpertsService* methods() { return this; }

  absl::StatusOr<grpc::ByteBuffer> ReplyTo(const v1::DescribeRequest& request) const;

  void AcceptCalls(Dispatcher& dispatcher);

 private:
  class ForwardCall;
  class StreamCall;

  RequestPath& path_;
};

}  // namespace expertd
