// Between the messages of expertd.v1.Experts and the server's plain structs.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "expertd/v1/expertd.pb.h"
#include "proto/codec.h"
#include "server/call/admission.h"

namespace expertd {

v1::DescribeResponse DescriptionOf(const ServedModel& model);

// It refuses only what a LayerCall cannot express. The call points into `payloads`.
absl::StatusOr<LayerCall> DecodeForward(const v1::ForwardRequest& header, const Payloads& payloads);

// The reply points into the pooled buffer. That of a failure has only the id and the status.
grpc::ByteBuffer EncodeForwardReply(std::uint64_t id, const AdmittedCall& call,
                                    const Outcome& outcome);

// The same, not yet joined.
struct ForwardReply {
  v1::ForwardResponse header;
  std::vector<OutgoingTensor> tensors;
};
ForwardReply ReplyOf(std::uint64_t id, const AdmittedCall& call, const Outcome& outcome);

}  // namespace expertd
