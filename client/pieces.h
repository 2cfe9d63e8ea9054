// Cuts a ForwardCall into requests, and puts their replies together.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/local/local_request.h"
#include "expertd/client.h"
#include "proto/codec.h"

namespace expertd {

class Pieces {
 public:
  using Inputs = std::vector<OutgoingTensor>;

  // What a request says beside the call's own fields.
  struct Envelope {
    std::uint64_t id = 0;
    std::uint64_t call_id = 0;
    const v1::DescribeResponse& server;  // What the request assumes of it.
    double timeout_seconds = 0;
    bool to_be_summed = false;  // Whether it goes to several servers, each with some experts.
    bool return_routing = false;
  };

  // Checks that the call's tensors agree with each other; the server checks them against the model.
  static absl::StatusOr<Pieces> Of(const ForwardCall& call, bool stripes);

  const ForwardCall& call() const { return *call_; }

  std::int64_t tokens() const { return tokens_; }

  // At least one, even for no tokens.
  std::int64_t count() const;

  // The piece's tensors, in the caller's buffers.
  Inputs InputsOf(std::int64_t piece) const;

  // For gRPC, which after a timeout can go on reading them while the caller frees its own.
  static Inputs CopyOf(Inputs inputs);

  LocalRequest::Outputs OutputsOf(std::int64_t piece, bool to_be_summed, int most_routes) const;

  // `inputs`, with the routes of a reply in place of what a router would read.
  static absl::StatusOr<Inputs> WithRoutesOf(const Reply& reply, Inputs inputs);

  v1::ForwardRequest HeaderOf(const Envelope& envelope) const;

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
