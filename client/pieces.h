// Cuts a ForwardCall into requests, and puts their replies together.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "expertd/client.h"
#include "proto/codec.h"

namespace expertd {

class Pieces {
 public:
  // What a request says beside the call's own fields.
  struct Envelope {
    std::uint64_t id = 0;
    std::string fingerprint;
    double timeout_seconds = 0;
    bool to_be_summed = false;  // Whether it goes to several servers, each with some experts.
  };

  // Checks that the call's tensors agree with each other; the server checks them against the model.
  static absl::StatusOr<Pieces> Of(const ForwardCall& call, bool stripes);

  const ForwardCall& call() const { return *call_; }

  // At least one, even for no tokens.
  std::int64_t count() const;

  grpc::ByteBuffer EncodeRequest(std::int64_t piece, const Envelope& envelope) const;

  // Writes the reply's tensors into the call's buffers. Several replies are added, in their order.
  absl::Status DecodeReplies(std::int64_t piece, std::span<const Reply> replies) const;

  // `status`, saying where the piece begins: the server counts a piece's tokens from zero.
  absl::Status Locate(std::int64_t piece, const absl::Status& status) const;

 private:
  explicit Pieces(const ForwardCall& call) : call_(std::make_unique<ForwardCall>(call)) {}

  // The rows of `tensor` that belong to a piece, as a matrix.
  template <typename View>
  View RowsOf(const View& tensor, std::int64_t piece) const;

  std::unique_ptr<const ForwardCall> call_;
  std::int64_t tokens_ = 0;
  std::int64_t tokens_per_piece_ = 1;
};

}  // namespace expertd
