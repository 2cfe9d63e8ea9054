// Cuts a ForwardCall into requests, and puts their replies together.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "expertd/client.h"

namespace expertd {

class Pieces {
 public:
  // Checks that the call's tensors agree with each other; the server checks them against the model.
  // `call` must outlive the result.
  static absl::StatusOr<Pieces> Of(const ForwardCall& call);

  // At least one, even for no tokens.
  std::int64_t count() const;

  grpc::ByteBuffer EncodeRequest(std::int64_t piece, const std::string& fingerprint) const;

  // Copies the reply's tensors into the call's buffers, and adds to `stats`.
  absl::Status DecodeReply(std::int64_t piece, const grpc::ByteBuffer& reply,
                           ForwardStats& stats) const;

  // `status`, saying where the piece begins: the server counts a piece's tokens from zero.
  absl::Status Locate(std::int64_t piece, const absl::Status& status) const;

 private:
  explicit Pieces(const ForwardCall& call) : call_(&call) {}

  // The rows of `tensor` that belong to a piece, as a matrix.
  template <typename View>
  View RowsOf(const View& tensor, std::int64_t piece) const;

  const ForwardCall* call_;
  std::int64_t tokens_ = 0;
  std::int64_t tokens_per_piece_ = 1;
};

}  // namespace expertd
