#include "client/pieces.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "base/status.h"
#include "client/optional_inputs.h"
#include "proto/codec.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Small enough that one piece travels while another runs, and large enough to fill a batch well.
constexpr std::int64_t kPieceBytes = 4 << 20;

std::span<const std::int64_t> Leading(const Shape& shape) {
  return std::span(shape).first(shape.size() - 1);
}

template <typename View>
std::int64_t RowBytes(const View& tensor) {
  return SizeOf(tensor.dtype) * tensor.shape.back();
}

template <typename View>
absl::Status CheckTensor(const char* name, const View& tensor, const Shape& like) {
  if (!FromWire(ToWire(tensor.dtype))) {
    return Invalid(name, ": a request cannot carry the dtype ", DTypeText(tensor.dtype));
  }
  if (tensor.shape.empty() || tensor.shape.back() < 1 || tensor.shape.back() > kMaxMessageBytes) {
    return Invalid(name,
                   ": expected a last dimension that holds one token's values, got the shape ",
                   ShapeText(tensor.shape));
  }
  if (!std::ranges::equal(Leading(tensor.shape), Leading(like))) {
    return Invalid(name, ": expected the leading dimensions ", ShapeText(Leading(like)),
                   " of hidden_states, got the shape ", ShapeText(tensor.shape));
  }
  return About(name, CheckByteCount(tensor.dtype, tensor.shape, std::ssize(tensor.bytes)));
}

absl::Status Receive(const char* name, const v1::Tensor& tensor, const Payloads& payloads,
                     int field, const MutableTensorView& into) {
  if (tensor.dtype() != ToWire(into.dtype) || !std::ranges::equal(tensor.shape(), into.shape) ||
      payloads.SizeOf(field) != std::ssize(into.bytes)) {
    return Invalid(name, ": the buffer is for ", DTypeText(into.dtype), " ", ShapeText(into.shape),
                   ", and the reply holds ", DTypeText(static_cast<DType>(tensor.dtype())), " ",
                   ShapeText(Shape(tensor.shape().begin(), tensor.shape().end())));
  }
  payloads.CopyTo(field, into.bytes.data());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Pieces> Pieces::Of(const ForwardCall& call) {
  const Shape& shape = call.hidden_states.shape;
  std::int64_t widest_row = 1;
  const auto check = [&](const char* name, const auto& tensor) {
    absl::Status status = CheckTensor(name, tensor, shape);
    if (status.ok()) widest_row = std::max(widest_row, RowBytes(tensor));
    return status;
  };
  EXPERTD_RETURN_IF_ERROR(check("hidden_states", call.hidden_states));
  EXPERTD_RETURN_IF_ERROR(check("output", call.output));
  for (const auto& [name, member] : kOptionalInputs) {
    if (const auto& tensor = call.*member) EXPERTD_RETURN_IF_ERROR(check(name, *tensor));
  }
  if (call.routes_used) {
    EXPERTD_RETURN_IF_ERROR(check("routes_used.ids", call.routes_used->ids));
    EXPERTD_RETURN_IF_ERROR(check("routes_used.weights", call.routes_used->weights));
  }
  Pieces pieces(call);
  pieces.tokens_ =
      std::accumulate(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies());
  pieces.tokens_per_piece_ = std::max<std::int64_t>(kPieceBytes / widest_row, 1);
  return pieces;
}

std::int64_t Pieces::count() const {
  return 1 + std::max<std::int64_t>(tokens_ - 1, 0) / tokens_per_piece_;
}

template <typename View>
View Pieces::RowsOf(const View& tensor, std::int64_t piece) const {
  const std::int64_t first = piece * tokens_per_piece_;
  const std::int64_t rows = std::min(tokens_per_piece_, tokens_ - first);
  return {.dtype = tensor.dtype,
          .shape = {rows, tensor.shape.back()},
          .bytes = tensor.bytes.subspan(first * RowBytes(tensor), rows * RowBytes(tensor))};
}

grpc::ByteBuffer Pieces::EncodeRequest(std::int64_t piece, const std::string& fingerprint) const {
  using Fields = v1::ForwardRequest;
  Fields header;
  header.set_layer(call_->layer);
  header.set_output_dtype(ToWire(call_->output.dtype));
  header.set_return_routing(call_->routes_used.has_value());
  header.set_routed_only(call_->routed_only);
  header.set_allow_partial(call_->allow_partial);
  header.set_fingerprint(fingerprint);

  std::vector<OutgoingTensor> tensors;
  const auto send = [&](int field, const TensorView& whole) {
    const TensorView rows = RowsOf(whole, piece);
    // A copy, since after a timeout gRPC can go on reading these bytes while the caller frees its
    // own.
    tensors.push_back(
        {field, rows.dtype, rows.shape, grpc::Slice(rows.bytes.data(), rows.bytes.size())});
  };
  send(Fields::kHiddenStatesFieldNumber, call_->hidden_states);
  for (const auto& [name, member] : kOptionalInputs) {
    if (const auto& tensor = call_->*member) {
      send(Fields::GetDescriptor()->FindFieldByName(name)->number(), *tensor);
    }
  }
  return Encode(header, tensors);
}

absl::Status Pieces::DecodeReply(std::int64_t piece, const grpc::ByteBuffer& reply,
                                 ForwardStats& stats) const {
  using Fields = v1::ForwardResponse;
  Fields header;
  EXPERTD_ASSIGN_OR_RETURN(const Payloads payloads, Payloads::Decode(reply, header));
  stats.queue_seconds += header.queue_seconds();
  stats.compute_seconds += header.compute_seconds();
  stats.batch_tokens = std::max(stats.batch_tokens, header.batch_tokens());
  if (const auto& used = call_->routes_used) {
    EXPERTD_RETURN_IF_ERROR(Receive("routes_used.ids", header.topk_ids(), payloads,
                                    Fields::kTopkIdsFieldNumber, RowsOf(used->ids, piece)));
    EXPERTD_RETURN_IF_ERROR(Receive("routes_used.weights", header.topk_weights(), payloads,
                                    Fields::kTopkWeightsFieldNumber, RowsOf(used->weights, piece)));
  }
  return Receive("output", header.output(), payloads, Fields::kOutputFieldNumber,
                 RowsOf(call_->output, piece));
}

absl::Status Pieces::Locate(std::int64_t piece, const absl::Status& status) const {
  if (piece == 0 || !absl::IsInvalidArgument(status)) return status;
  return About(absl::StrCat("counting from token ", piece * tokens_per_piece_), status);
}

}  // namespace expertd
