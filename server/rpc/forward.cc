#include "server/rpc/forward.h"

#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"
#include "proto/codec.h"
#include "server/rpc/validation.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Fields = v1::ForwardRequest;

template <typename Id>
absl::Status CopyIds(const Payloads& payloads, int num_experts, const Rows& out) {
  std::vector<Id> ids(payloads.SizeOf(Fields::kTopkIdsFieldNumber) / sizeof(Id));
  payloads.CopyTo(Fields::kTopkIdsFieldNumber, ids.data());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (ids[slot] < kNoExpert || ids[slot] >= num_experts) {
      return Invalid("topk_ids: expected ids from -1 to ", num_experts - 1, ", got ", ids[slot],
                     " at [", slot / out.width, ", ", slot % out.width, "]");
    }
    out.Row<std::int32_t>(0)[slot] = static_cast<std::int32_t>(ids[slot]);
  }
  return absl::OkStatus();
}

absl::Status CopyTensors(const Fields& header, const Payloads& payloads, int num_experts,
                         const Segment& whole) {
  if (header.has_topk_ids()) {
    const auto copy_ids =
        header.topk_ids().dtype() == v1::DTYPE_I64 ? CopyIds<std::int64_t> : CopyIds<std::int32_t>;
    EXPERTD_RETURN_IF_ERROR(copy_ids(payloads, num_experts, whole.ids));
  }
  if (header.has_topk_weights()) {
    std::vector<std::byte> weights(payloads.SizeOf(Fields::kTopkWeightsFieldNumber));
    payloads.CopyTo(Fields::kTopkWeightsFieldNumber, weights.data());
    Convert(static_cast<DType>(header.topk_weights().dtype()), weights.data(), DType::kF32,
            whole.weights.data, std::int64_t{whole.tokens} * whole.weights.width);
  }
  payloads.CopyTo(Fields::kHiddenStatesFieldNumber, whole.input.data);
  payloads.CopyTo(Fields::kHiddenScalesFieldNumber, whole.input_scales.data);
  payloads.CopyTo(Fields::kRouterInputFieldNumber, whole.router_input.data);
  payloads.CopyTo(Fields::kRouterLogitsFieldNumber, whole.logits.data);
  return absl::OkStatus();
}

OutgoingTensor Lend(const DecodedForward& forward, int field, const Rows& rows) {
  return {.field = field,
          .dtype = rows.dtype,
          .shape = {forward.request.whole.tokens, rows.width},
          .data = forward.SliceOf(rows)};
}

}  // namespace

grpc::Slice DecodedForward::SliceOf(const Rows& rows) const {
  const auto release = [](void* owner) { delete static_cast<std::shared_ptr<std::byte>*>(owner); };
  return {rows.data, static_cast<std::size_t>(rows.BytesOf(request.whole.tokens)), release,
          new std::shared_ptr<std::byte>(buffer)};
}

absl::StatusOr<DecodedForward> DecodeForward(const Fields& header, const Payloads& payloads,
                                             const v1::DescribeResponse& model, BufferPool& pool,
                                             BufferPool::Owner owner) {
  DecodedForward forward = {.return_routing = header.return_routing()};
  EXPERTD_ASSIGN_OR_RETURN(forward.request, ValidateForward(header, payloads, model));
  Segment& whole = forward.request.whole;

  const auto padded_bytes = [&](const Rows& rows) {
    return RoundUp(rows.BytesOf(whole.tokens), BufferPool::kAlignment);
  };
  if (padded_bytes(whole.output) + (forward.return_routing ? 2 * padded_bytes(whole.ids) : 0) >=
      kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the reply would pass the limit of ",
                                                     kMaxMessageBytes,
                                                     " bytes a message; send fewer tokens"));
  }
  std::int64_t bytes = 0;
  for (const Rows* rows : whole.all_rows()) bytes += padded_bytes(*rows);
  EXPERTD_ASSIGN_OR_RETURN(forward.buffer, pool.Take(bytes, owner));
  std::byte* next = forward.buffer.get();
  for (Rows* rows : whole.all_rows()) {
    if (rows->width > 0) rows->data = std::exchange(next, next + padded_bytes(*rows));
  }
  EXPERTD_RETURN_IF_ERROR(CopyTensors(header, payloads, model.num_experts(), whole));
  return forward;
}

grpc::ByteBuffer EncodeReply(std::uint64_t id, const DecodedForward& forward,
                             const Outcome& outcome) {
  using Response = v1::ForwardResponse;
  Response header;
  header.set_id(id);
  if (!outcome.status.ok()) {
    header.set_code(outcome.status.raw_code());
    header.set_error(std::string(outcome.status.message()));
    return Encode(header, {});
  }
  header.set_queue_seconds(Seconds(outcome.queue_time));
  header.set_compute_seconds(Seconds(outcome.compute_time));
  header.set_batch_tokens(outcome.batch_tokens);
  const Segment& whole = forward.request.whole;
  std::vector<OutgoingTensor> tensors;
  tensors.push_back(Lend(forward, Response::kOutputFieldNumber, whole.output));
  if (forward.return_routing) {
    tensors.push_back(Lend(forward, Response::kTopkIdsFieldNumber, whole.ids));
    tensors.push_back(Lend(forward, Response::kTopkWeightsFieldNumber, whole.weights));
  }
  return Encode(header, tensors);
}

}  // namespace expertd
