// From a ModelInferRequest on the wire to a LayerCall, and from its result to a ModelInferResponse.
// What a LayerCall must satisfy is left to its admission.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/codec.h"
#include "server/call/admission.h"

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
  LayerCall call;  // It points into the next two.
  Payloads payloads;
  std::vector<std::byte> typed_ids;  // As raw values.
  InferReplyForm form;
};

// Copies no tensor but typed ids.
absl::StatusOr<DecodedInfer> DecodeInfer(const grpc::ByteBuffer& message, const ServedModel& held);

// For a call that succeeded. The reply points into the pooled buffer.
grpc::ByteBuffer EncodeInferReply(const InferReplyForm& form, const AdmittedCall& call,
                                  const Outcome& outcome);

}  // namespace expertd
