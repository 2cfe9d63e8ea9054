#include "server/call/admission.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/call/validation.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

template <typename Id>
absl::Status CopyIds(const ScatteredBytes& sent, int num_experts, const Rows& out) {
  std::vector<Id> ids(sent.size() / sizeof(Id));
  sent.CopyTo(ids.data());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (ids[slot] < kNoExpert || ids[slot] >= num_experts) {
      return Invalid("topk_ids: expected ids from -1 to ", num_experts - 1, ", got ", ids[slot],
                     " at [", slot / out.width, ", ", slot % out.width, "]");
    }
    out.Row<std::int32_t>(0)[slot] = static_cast<std::int32_t>(ids[slot]);
  }
  return absl::OkStatus();
}

absl::Status CopyTensors(const LayerCall& call, int num_experts, const Segment& whole) {
  if (call.topk_ids) {
    const auto copy_ids =
        call.topk_ids->dtype == DType::kI64 ? CopyIds<std::int64_t> : CopyIds<std::int32_t>;
    EXPERTD_RETURN_IF_ERROR(copy_ids(call.topk_ids->data, num_experts, whole.ids));
  }
  if (call.topk_weights) {
    std::vector<std::byte> weights(call.topk_weights->data.size());
    call.topk_weights->data.CopyTo(weights.data());
    Convert(call.topk_weights->dtype, weights.data(), DType::kF32, whole.weights.data,
            std::int64_t{whole.tokens} * whole.weights.width);
  }
  if (call.hidden_scales) call.hidden_scales->data.CopyTo(whole.input_scales.data);
  if (call.router_logits) call.router_logits->data.CopyTo(whole.logits.data);
  if (call.shared_output) return absl::OkStatus();
  if (call.hidden_states) call.hidden_states->data.CopyTo(whole.input.data);
  if (call.router_input) call.router_input->data.CopyTo(whole.router_input.data);
  return absl::OkStatus();
}

// Only for the large tensors. Whatever they hold, or come to hold, affects their own tokens alone.
absl::Status UseInPlace(const LayerCall& call, std::span<std::byte> output, Segment& whole) {
  if (std::ssize(output) < whole.output.BytesOf(whole.tokens)) {
    return Invalid("output: expected room for ", whole.output.BytesOf(whole.tokens), " bytes, got ",
                   output.size());
  }
  const auto data_of = [](const std::optional<SentTensor>& tensor) {
    return tensor ? const_cast<std::byte*>(tensor->data.contiguous()) : nullptr;
  };
  whole.input.data = data_of(call.hidden_states);
  whole.router_input.data = data_of(call.router_input);
  whole.output.data = output.data();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<AdmittedCall> Admit(const LayerCall& call, const ServedModel& model,
                                   BufferPool& pool, BufferPool::Owner owner) {
  AdmittedCall admitted = {.return_routing = call.return_routing};
  EXPERTD_ASSIGN_OR_RETURN(admitted.request, Validate(call, model));
  Segment& whole = admitted.request.whole;

  const auto padded_bytes = [&](const Rows& rows) {
    return RoundUp(rows.BytesOf(whole.tokens), BufferPool::kAlignment);
  };
  if (padded_bytes(whole.output) + (call.return_routing ? 2 * padded_bytes(whole.ids) : 0) >=
      model.max_message_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the reply would pass the limit of ",
                                                     model.max_message_bytes,
                                                     " bytes a message; send fewer tokens"));
  }
  if (call.shared_output) EXPERTD_RETURN_IF_ERROR(UseInPlace(call, *call.shared_output, whole));
  const auto needs_memory = [](const Rows* rows) { return rows->width > 0 && !*rows; };
  std::int64_t bytes = 0;
  for (const Rows* rows : whole.all_rows()) bytes += needs_memory(rows) ? padded_bytes(*rows) : 0;
  if (std::ranges::any_of(whole.all_rows(), needs_memory)) {
    EXPERTD_ASSIGN_OR_RETURN(admitted.buffer, pool.Take(bytes, owner));
  }
  std::byte* next = admitted.buffer.get();
  for (Rows* rows : whole.all_rows()) {
    if (needs_memory(rows)) rows->data = std::exchange(next, next + padded_bytes(*rows));
  }
  EXPERTD_RETURN_IF_ERROR(CopyTensors(call, model.spec.num_experts, whole));
  return admitted;
}

}  // namespace expertd
