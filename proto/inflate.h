// Compressed messages. gRPC would inflate one whole before it looked at its size, so servers and
// channels turn that off, and it is done here.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd {

// A received message's bytes, inflated if they came as gzip or deflate. Fails with
// RESOURCE_EXHAUSTED once they pass `most_bytes`, or are out of all proportion to what was sent.
absl::StatusOr<std::vector<grpc::Slice>> InflatedSlices(const grpc::ByteBuffer& message,
                                                        std::int64_t most_bytes);

}  // namespace expertd
