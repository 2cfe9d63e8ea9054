// From a ForwardRequest on the wire to a request for the engine, and back to a ForwardResponse.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "expertd/v1/expertd.pb.h"
#include "proto/codec.h"
#include "server/engine/buffer_pool.h"
#include "server/engine/request.h"

namespace expertd {

struct DecodedForward {
  // One of the request's Rows, with no copy. The slice holds the buffer.
  grpc::Slice SliceOf(const Rows& rows) const;

  Request request;
  std::shared_ptr<std::byte> buffer;  // Holds all that `request` points to.
  bool return_routing = false;
};

// Checks everything about a message against `model`, and copies its tensors, once, into the pool.
absl::StatusOr<DecodedForward> DecodeForward(const v1::ForwardRequest& header,
                                             const Payloads& payloads,
                                             const v1::DescribeResponse& model, BufferPool& pool,
                                             BufferPool::Owner owner);

// The reply points into the pooled buffer, and holds it until gRPC has sent it. That of a
// failure has only the id and the status.
grpc::ByteBuffer EncodeReply(std::uint64_t id, const DecodedForward& forward,
                             const Outcome& outcome);

}  // namespace expertd
