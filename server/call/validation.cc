#include "server/call/validation.h"

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "absl/strings/str_join.h"
#include "base/ranges.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

constexpr std::array kFloats = {DType::kBF16, DType::kF16, DType::kF32};
constexpr std::array kInputTypes = {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3};
constexpr std::array kScaleTypes = {DType::kF32};
constexpr std::array kIdTypes = {DType::kI32, DType::kI64};

absl::Status CheckDType(DType dtype, std::span<const DType> allowed) {
  if (std::ranges::contains(allowed, dtype)) return absl::OkStatus();
  const auto append_name = [](std::string* out, DType d) { out->append(NameOf(d)); };
  return Invalid("expected the dtype ", absl::StrJoin(allowed, " or ", append_name), ", got ",
                 DTypeText(dtype));
}

// Checks a call's tensors, and fills in its Segment.
class TensorChecker {
 public:
  explicit TensorChecker(Segment& segment) : segment_(segment) {}

  // The tensor must be there, with from `columns` to `most_columns`. The first one checked gives T.
  absl::Status Check(const char* name, const std::optional<SentTensor>& tensor, Rows& rows,
                     std::span<const DType> dtypes, int columns, int most_columns = 0) {
    if (!tensor) return Invalid(name, ": it is required");
    const auto check = [&] {
      EXPERTD_RETURN_IF_ERROR(CheckDType(tensor->dtype, dtypes));
      const std::span shape(tensor->shape);
      if (shape.size() != 2 || (knows_tokens_ && shape[0] != segment_.tokens) ||
          shape[1] < columns || shape[1] > std::max(columns, most_columns)) {
        return Invalid("expected the shape [", knows_tokens_ ? absl::StrCat(segment_.tokens) : "T",
                       ", ", columns, most_columns > 0 ? absl::StrCat(" to ", most_columns) : "",
                       "], got ", ShapeText(shape));
      }
      EXPERTD_RETURN_IF_ERROR(CheckByteCount(tensor->dtype, shape, tensor->data.size()));
      segment_.tokens = static_cast<int>(shape[0]);
      rows = {.dtype = tensor->dtype, .width = static_cast<int>(shape[1])};
      knows_tokens_ = true;
      return absl::OkStatus();
    };
    const absl::Status status = check();
    return status.ok() ? status : About(name, status);
  }

 private:
  Segment& segment_;
  bool knows_tokens_ = false;
};

// A proxy may have sent the call to another server than the one that the caller was told about.
absl::Status CheckAssumptions(const LayerCall& call, const ServedModel& model) {
  const auto differs = [](const std::string& assumed, const std::string& own) {
    return !assumed.empty() && assumed != own;
  };
  const auto refuse = [](const std::string& assumed, const auto&... truth) {
    return absl::FailedPreconditionError(
        absl::StrCat(truth..., ", and the request expects ", absl::CEscape(assumed.substr(0, 64))));
  };
  if (differs(call.fingerprint, model.fingerprint)) {
    return refuse(call.fingerprint, "fingerprint: this server holds the checkpoint ",
                  model.fingerprint);
  }
  if (differs(call.digest, model.digest)) {
    return refuse(call.digest, "digest: this server holds experts ",
                  RangeText(model.experts.first, model.experts.count), " of layers ",
                  RangesText(model.layers), " with the digest ", model.digest);
  }
  if (differs(call.numerics, model.numerics)) {
    return refuse(call.numerics, "numerics: this server computes as ", model.numerics);
  }
  return absl::OkStatus();
}

absl::StatusOr<int> CheckLayer(const LayerCall& call, const ServedModel& model) {
  if (!call.layer) return Invalid("layer: it is required");
  if (!std::ranges::binary_search(model.layers, *call.layer)) {
    return absl::NotFoundError(absl::StrCat("layer ", *call.layer,
                                            " is not held here; the layers held are ",
                                            RangesText(model.layers)));
  }
  if (!model.holds_every_expert() && !call.allow_partial) {
    return absl::FailedPreconditionError(absl::StrCat(
        "allow_partial: it is not set, and this server holds only experts ",
        RangeText(model.experts.first, model.experts.count), " of ", model.spec.num_experts));
  }
  return *call.layer;
}

absl::StatusOr<Given> WhatIsGiven(const LayerCall& call) {
  if (call.topk_weights) {
    if (call.topk_ids && !call.router_logits) return Given::kIdsAndWeights;
    return Invalid("topk_weights: expected topk_ids beside it, and no router_logits");
  }
  if (call.routed_only) return Invalid("routed_only: it needs topk_ids and topk_weights");
  if (call.router_logits) return call.topk_ids ? Given::kLogitsAndIds : Given::kLogits;
  if (call.topk_ids) return Invalid("topk_ids: expected topk_weights or router_logits beside it");
  return Given::kNothing;
}

// Some layers can run only some forms of a call.
absl::Status CheckForm(const BatchKind& kind, const ServedModel& model) {
  const LayerSpec spec = SpecOfLayer(model.spec, model.overrides, kind.layer);
  if (spec.router.at_caller && kind.given != Given::kIdsAndWeights) {
    return Invalid("topk_ids and topk_weights: they are required, since the router of layer ",
                   kind.layer, " of ", model.family, " stays with the caller");
  }
  if (spec.sum_norm.enabled && !model.holds_every_expert() && !kind.routed_only) {
    return Invalid(
        "routed_only: it is required, since this model has a norm on the sum of all its "
        "experts, and this server holds only some");
  }
  return absl::OkStatus();
}

absl::Status CheckInputs(const LayerCall& call, const LayerSpec& spec, TensorChecker& tensors,
                         Request& request) {
  Segment& whole = request.whole;
  const int width = call.routed_only ? spec.routed_size() : spec.hidden_size;
  EXPERTD_RETURN_IF_ERROR(
      tensors.Check("hidden_states", call.hidden_states, whole.input, kInputTypes, width));
  if (whole.input.dtype == DType::kF8E4M3) {
    EXPERTD_RETURN_IF_ERROR(tensors.Check("hidden_scales", call.hidden_scales, whole.input_scales,
                                          kScaleTypes, CeilDiv(width, kFp8Group)));
  } else if (call.hidden_scales) {
    return Invalid("hidden_scales: expected none, since hidden_states is not F8_E4M3");
  }
  if (spec.router.separate_input && request.kind.given == Given::kNothing) {
    return tensors.Check("router_input", call.router_input, whole.router_input, kFloats, width);
  }
  if (!call.router_input) return absl::OkStatus();
  return Invalid("router_input: expected none, since ",
                 spec.router.separate_input ? "the request brings the router's results"
                                            : "this model's router reads hidden_states");
}

absl::Status CheckRoutes(const LayerCall& call, const LayerSpec& spec, TensorChecker& tensors,
                         Request& request) {
  BatchKind& kind = request.kind;
  if (kind.has_logits()) {
    EXPERTD_RETURN_IF_ERROR(tensors.Check("router_logits", call.router_logits, request.whole.logits,
                                          kFloats, spec.num_experts));
  }
  Rows sent = {.width = spec.top_k};
  if (kind.has_ids()) {
    EXPERTD_RETURN_IF_ERROR(tensors.Check("topk_ids", call.topk_ids, sent, kIdTypes, 1, kMaxTopK));
  }
  kind.top_k = sent.width;
  if (kind.has_ids() || call.return_routing) {
    request.whole.ids = {.dtype = DType::kI32, .width = kind.top_k};
    request.whole.weights = {.dtype = DType::kF32, .width = kind.top_k};
  }
  if (kind.given != Given::kIdsAndWeights) return absl::OkStatus();
  return tensors.Check("topk_weights", call.topk_weights, sent, kFloats, kind.top_k);
}

}  // namespace

absl::StatusOr<Request> Validate(const LayerCall& call, const ServedModel& model) {
  EXPERTD_RETURN_IF_ERROR(CheckAssumptions(call, model));
  if (!(call.timeout_seconds >= 0)) {
    return Invalid("timeout_seconds: expected 0 or more, got ", call.timeout_seconds);
  }
  Request request = {.kind = {.routed_only = call.routed_only},
                     .call_tokens = call.call_tokens,
                     .call_id = call.call_id};
  EXPERTD_ASSIGN_OR_RETURN(request.kind.layer, CheckLayer(call, model));
  EXPERTD_ASSIGN_OR_RETURN(request.kind.given, WhatIsGiven(call));
  EXPERTD_RETURN_IF_ERROR(CheckForm(request.kind, model));
  TensorChecker tensors(request.whole);
  EXPERTD_RETURN_IF_ERROR(CheckInputs(call, model.spec, tensors, request));
  EXPERTD_RETURN_IF_ERROR(CheckRoutes(call, model.spec, tensors, request));

  const Rows& input = request.whole.input;
  const DType output_type =
      call.output_dtype.value_or(DefaultOutputType(input.dtype, !model.holds_every_expert()));
  EXPERTD_RETURN_IF_ERROR(About("output_dtype", CheckDType(output_type, kFloats)));
  request.whole.output = {.dtype = output_type, .width = input.width};
  return request;
}

}  // namespace expertd
