#include "client/pieces.h"

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "client/optional_inputs.h"
#include "client/servers/loop.h"
#include "proto/codec.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Fields = v1::ForwardRequest;
using Response = v1::ForwardResponse;

// Up to this size, a call is quickest in one piece.
constexpr std::int64_t kWholeBytes = 256 << 10;
// Two for each connection, so that one is copied while the other travels.
constexpr int kPiecesWanted = 2 * kStripes;
// A larger piece would fall out of the cores' caches, and keep its server waiting for the first.
constexpr std::int64_t kPieceBytes = 1 << 20;
// Far above any model's. A message over the limit would end its stream, and other calls with it.
constexpr std::int64_t kMostColumns = 1 << 18;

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
  if (tensor.shape.empty() || tensor.shape.back() < 1 || tensor.shape.back() > kMostColumns) {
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
  const ScatteredBytes data = payloads.At({field});
  if (tensor.dtype() != ToWire(into.dtype) || !std::ranges::equal(tensor.shape(), into.shape) ||
      data.size() != std::ssize(into.bytes)) {
    return Invalid(name, ": the buffer is for ", DTypeText(into.dtype), " ", ShapeText(into.shape),
                   ", and the reply holds ", DTypeText(static_cast<DType>(tensor.dtype())), " ",
                   ShapeText(Shape(tensor.shape().begin(), tensor.shape().end())));
  }
  if (data.contiguous() != into.bytes.data()) data.CopyTo(into.bytes.data());
  return absl::OkStatus();
}

absl::Status ReceiveOutput(const Reply& reply, const MutableTensorView& into) {
  return Receive("output", reply.header.output(), reply.payloads, Response::kOutputFieldNumber,
                 into);
}

// In FP32, with one rounding at the end.
absl::Status AddOutputs(std::span<const Reply> replies, const MutableTensorView& into) {
  std::vector<float> sum(into.bytes.size() / SizeOf(into.dtype));
  std::vector<float> term(sum.size());
  for (const Reply& reply : replies) {
    EXPERTD_RETURN_IF_ERROR(
        ReceiveOutput(reply, {DType::kF32, into.shape, std::as_writable_bytes(std::span(term))}));
    std::ranges::transform(sum, term, sum.begin(), std::plus());
  }
  Convert(DType::kF32, sum.data(), into.dtype, into.bytes.data(), std::ssize(sum));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Pieces> Pieces::Of(const ForwardCall& call, bool stripes) {
  const Shape& shape = call.hidden_states.shape;
  std::int64_t widest_row = 1;
  const auto check = [&](const char* name, const auto& tensor) {
    absl::Status status = CheckTensor(name, tensor, shape);
    if (status.ok()) widest_row = std::max(widest_row, RowBytes(tensor));
    return status;
  };
  EXPERTD_RETURN_IF_ERROR(check("hidden_states", call.hidden_states));
  EXPERTD_RETURN_IF_ERROR(check("output", call.output));
  if (!IsFloat(call.output.dtype)) {
    return Invalid("output_dtype: expected BF16 or F16 or F32, got ", DTypeText(call.output.dtype));
  }
  int inputs = 1;
  for (const auto& [name, member] : kOptionalInputs) {
    const auto& tensor = call.*member;
    if (!tensor) continue;
    EXPERTD_RETURN_IF_ERROR(check(name, *tensor));
    ++inputs;
  }
  if (call.routes_used) {
    EXPERTD_RETURN_IF_ERROR(check("routes_used.ids", call.routes_used->ids));
    EXPERTD_RETURN_IF_ERROR(check("routes_used.weights", call.routes_used->weights));
  }
  Pieces pieces(call);
  pieces.tokens_ = std::ranges::fold_left(Leading(shape), std::int64_t{1}, std::multiplies());
  const std::int64_t bytes =
      !stripes ? kMaxMessageBytes / std::max(4, inputs + 1)
               : std::clamp(pieces.tokens_ * widest_row / kPiecesWanted, kWholeBytes, kPieceBytes);
  pieces.tokens_per_piece_ = (bytes + widest_row - 1) / widest_row;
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

Pieces::Inputs Pieces::InputsOf(std::int64_t piece) const {
  Inputs inputs;
  const auto add = [&](int field, const TensorView& whole) {
    const TensorView rows = RowsOf(whole, piece);
    inputs.push_back(
        {field, rows.dtype, rows.shape,
         grpc::Slice(rows.bytes.data(), rows.bytes.size(), grpc::Slice::STATIC_SLICE)});
  };
  add(Fields::kHiddenStatesFieldNumber, call_->hidden_states);
  for (const auto& [name, member] : kOptionalInputs) {
    if (const auto& tensor = (*call_).*member) {
      add(Fields::GetDescriptor()->FindFieldByName(name)->number(), *tensor);
    }
  }
  return inputs;
}

Pieces::Inputs Pieces::CopyOf(Inputs inputs) {
  for (OutgoingTensor& input : inputs) input.data = {input.data.begin(), input.data.size()};
  return inputs;
}

LocalRequest::Outputs Pieces::OutputsOf(std::int64_t piece, bool to_be_summed,
                                        int most_routes) const {
  // The reply has the shape of the hidden states, whatever that of the caller's output.
  const Shape shape = RowsOf(call_->hidden_states, piece).shape;
  LocalRequest::Outputs outputs = {
      .output_bytes =
          shape[0] * shape[1] * SizeOf(to_be_summed ? DType::kF32 : call_->output.dtype),
      .route_bytes = shape[0] * most_routes * SizeOf(DType::kF32)};
  if (!to_be_summed && call_->output.shape.back() == shape[1]) {
    outputs.destination = RowsOf(call_->output, piece).bytes;
    outputs.whole_destination = call_->output.bytes;
  }
  return outputs;
}

absl::StatusOr<Pieces::Inputs> Pieces::WithRoutesOf(const Reply& reply, Inputs inputs) {
  if (!reply.header.has_topk_ids()) return absl::DataLossError("the reply lacks its routes");
  std::erase_if(inputs, [](const OutgoingTensor& input) {
    return input.field == Fields::kRouterInputFieldNumber ||
           input.field == Fields::kRouterLogitsFieldNumber;
  });
  const auto pass_on = [&](int from, int to, DType dtype, const v1::Tensor& tensor) {
    const ScatteredBytes received = reply.payloads.At({from});
    std::string bytes(received.size(), '\0');
    received.CopyTo(bytes.data());
    inputs.push_back(
        {to, dtype, {tensor.shape().begin(), tensor.shape().end()}, grpc::Slice(bytes)});
  };
  pass_on(Response::kTopkIdsFieldNumber, Fields::kTopkIdsFieldNumber, DType::kI32,
          reply.header.topk_ids());
  pass_on(Response::kTopkWeightsFieldNumber, Fields::kTopkWeightsFieldNumber, DType::kF32,
          reply.header.topk_weights());
  return inputs;
}

Fields Pieces::HeaderOf(const Envelope& envelope) const {
  Fields header;
  header.set_layer(call_->layer);
  header.set_output_dtype(ToWire(envelope.to_be_summed ? DType::kF32 : call_->output.dtype));
  header.set_return_routing(envelope.return_routing);
  header.set_routed_only(call_->routed_only);
  header.set_allow_partial(call_->allow_partial || envelope.to_be_summed);
  header.set_fingerprint(envelope.server.fingerprint());
  header.set_digest(envelope.server.digest());
  header.set_numerics(envelope.server.numerics());
  header.set_id(envelope.id);
  // A server with no digest is of 0.1, which refuses fields that it does not know.
  if (!envelope.server.digest().empty()) header.set_call_id(envelope.call_id);
  header.set_timeout_seconds(envelope.timeout_seconds);
  if (count() > 1) header.set_call_tokens(tokens_);
  return header;
}

absl::Status Pieces::DecodeReplies(std::int64_t piece, std::span<const Reply> replies) const {
  if (const auto& used = call_->routes_used) {
    const auto& [header, payloads] = replies.front();
    EXPERTD_RETURN_IF_ERROR(Receive("routes_used.ids", header.topk_ids(), payloads,
                                    Response::kTopkIdsFieldNumber, RowsOf(used->ids, piece)));
    EXPERTD_RETURN_IF_ERROR(Receive("routes_used.weights", header.topk_weights(), payloads,
                                    Response::kTopkWeightsFieldNumber,
                                    RowsOf(used->weights, piece)));
  }
  const MutableTensorView output = RowsOf(call_->output, piece);
  return replies.size() == 1 ? ReceiveOutput(replies.front(), output) : AddOutputs(replies, output);
}

absl::Status Pieces::Locate(std::int64_t piece, const absl::Status& status) const {
  if (piece == 0 || !absl::IsInvalidArgument(status)) return status;
  return About(absl::StrCat("counting from token ", piece * tokens_per_piece_), status);
}

}  // namespace expertd
