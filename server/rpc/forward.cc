#include "server/rpc/forward.h"

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "proto/codec.h"
#include "server/rpc/validation.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Fields = v1::ForwardRequest;

template <typename Id>
absl::Status CopyIds(const Payloads& payloads, int num_experts, int top_k, std::int32_t* out) {
  std::vector<Id> ids(payloads.SizeOf(Fields::kTopkIdsFieldNumber) / sizeof(Id));
  payloads.CopyTo(Fields::kTopkIdsFieldNumber, ids.data());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (ids[slot] < kNoExpert || ids[slot] >= num_experts) {
      return Invalid("topk_ids: expected ids from -1 to ", num_experts - 1, ", got ", ids[slot],
                     " at [", slot / top_k, ", ", slot % top_k, "]");
    }
    out[slot] = static_cast<std::int32_t>(ids[slot]);
  }
  return absl::OkStatus();
}

absl::Status CopyRoutes(const Fields& header, const Payloads& payloads, int num_experts,
                        const Request& request) {
  const int top_k = request.kind.top_k;
  std::vector<std::byte> weights(payloads.SizeOf(Fields::kTopkWeightsFieldNumber));
  payloads.CopyTo(Fields::kTopkWeightsFieldNumber, weights.data());
  Convert(static_cast<DType>(header.topk_weights().dtype()), weights.data(), DType::kF32,
          request.whole.weights, std::int64_t{request.whole.tokens} * top_k);
  const auto copy_ids =
      header.topk_ids().dtype() == v1::DTYPE_I64 ? CopyIds<std::int64_t> : CopyIds<std::int32_t>;
  return copy_ids(payloads, num_experts, top_k, request.whole.ids);
}

OutgoingTensor Lend(const DecodedForward& forward, int field, DType dtype, int width, void* data) {
  const int tokens = forward.request.whole.tokens;
  const auto release = [](void* owner) { delete static_cast<std::shared_ptr<std::byte>*>(owner); };
  return {.field = field,
          .dtype = dtype,
          .shape = {tokens, width},
          .data = grpc::Slice(data, SizeOf(dtype) * tokens * width, release,
                              new std::shared_ptr<std::byte>(forward.buffer))};
}

}  // namespace

absl::StatusOr<DecodedForward> DecodeForward(const grpc::ByteBuffer& message,
                                             const v1::DescribeResponse& model, BufferPool& pool) {
  Fields header;
  EXPERTD_ASSIGN_OR_RETURN(const Payloads payloads, Payloads::Decode(message, header));
  DecodedForward forward = {.hidden_size = model.hidden_size(),
                            .return_routing = header.return_routing()};
  EXPERTD_ASSIGN_OR_RETURN(forward.request, ValidateForward(header, payloads, model));
  Segment& whole = forward.request.whole;
  const BatchKind& kind = forward.request.kind;

  const auto padded_bytes = [&](DType dtype, int width) {
    return RoundUp(SizeOf(dtype) * whole.tokens * width, BufferPool::kAlignment);
  };
  const bool has_routes = kind.caller_routes || forward.return_routing;
  const std::int64_t input_bytes = padded_bytes(whole.input_type, forward.hidden_size);
  const std::int64_t output_bytes = padded_bytes(whole.output_type, forward.hidden_size);
  const std::int64_t route_bytes = has_routes ? padded_bytes(DType::kI32, kind.top_k) : 0;
  const std::int64_t reply_bytes = output_bytes + (forward.return_routing ? 2 * route_bytes : 0);
  if (reply_bytes >= kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the reply would pass the limit of ",
                                                     kMaxMessageBytes,
                                                     " bytes a message; send fewer tokens"));
  }
  EXPERTD_ASSIGN_OR_RETURN(forward.buffer, pool.Take(input_bytes + output_bytes + 2 * route_bytes));

  whole.input = forward.buffer.get();
  whole.output = forward.buffer.get() + input_bytes;
  if (has_routes) {
    whole.ids = reinterpret_cast<std::int32_t*>(whole.output + output_bytes);
    whole.weights = reinterpret_cast<float*>(whole.output + output_bytes + route_bytes);
  }
  if (kind.caller_routes) {
    EXPERTD_RETURN_IF_ERROR(CopyRoutes(header, payloads, model.num_experts(), forward.request));
  }
  payloads.CopyTo(Fields::kHiddenStatesFieldNumber, forward.buffer.get());
  return forward;
}

grpc::ByteBuffer EncodeReply(const DecodedForward& forward, const Outcome& outcome) {
  using Reply = v1::ForwardResponse;
  Reply header;
  header.set_queue_seconds(Seconds(outcome.queue_time));
  header.set_compute_seconds(Seconds(outcome.compute_time));
  header.set_batch_tokens(outcome.batch_tokens);
  const Segment& whole = forward.request.whole;
  std::vector<OutgoingTensor> tensors;
  tensors.push_back(Lend(forward, Reply::kOutputFieldNumber, whole.output_type, forward.hidden_size,
                         whole.output));
  if (forward.return_routing) {
    const int top_k = forward.request.kind.top_k;
    tensors.push_back(Lend(forward, Reply::kTopkIdsFieldNumber, DType::kI32, top_k, whole.ids));
    tensors.push_back(
        Lend(forward, Reply::kTopkWeightsFieldNumber, DType::kF32, top_k, whole.weights));
  }
  return Encode(header, tensors);
}

}  // namespace expertd
