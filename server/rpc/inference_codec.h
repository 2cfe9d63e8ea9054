// From a ModelInferRequest on the wire to a ForwardRequest, and from its result to a
// ModelInferResponse. What a ForwardRequest must satisfy is left to the request path.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/codec.h"
#include "server/rpc/forward.h"

namespace expertd {

// What the reply needs to know of the request.
struct InferReplyForm {
  struct Output {
    const char* name;
    Rows Segment::* rows;
  };

  std::string model_name;
  std::string id;
  Shape leading;  // The dimensions that are tokens.
  std::vector<Output> outputs;
  bool typed = false;
};

struct DecodedInfer {
  v1::ForwardRequest header;
  Payloads payloads;
  InferReplyForm form;
};

// Copies no tensor but typed ids.
absl::StatusOr<DecodedInfer> DecodeInfer(const grpc::ByteBuffer& message,
                                         const v1::DescribeResponse& held);

// For a call that succeeded. The reply points into the pooled buffer.
grpc::ByteBuffer EncodeInferReply(const InferReplyForm& form, const DecodedForward& forward,
                                  const Outcome& outcome);

}  // namespace expertd
