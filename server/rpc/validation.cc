#include "server/rpc/validation.h"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/ranges.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Fields = v1::ForwardRequest;

template <typename Element>
std::span<const Element> SpanOf(const google::protobuf::RepeatedField<Element>& field) {
  if (field.empty()) return {};
  return {field.data(), static_cast<std::size_t>(field.size())};
}

const std::vector kFloats = {DType::kBF16, DType::kF16, DType::kF32};
const std::vector kInputTypes = {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3};

absl::StatusOr<DType> CheckDType(v1::DType wire, const std::vector<DType>& allowed) {
  const std::optional<DType> dtype = FromWire(wire);
  if (dtype && std::ranges::count(allowed, *dtype) > 0) return *dtype;
  const auto append_name = [](std::string* out, DType d) { out->append(NameOf(d)); };
  return Invalid("expected the dtype ", absl::StrJoin(allowed, " or ", append_name), ", got ",
                 dtype                           ? DTypeText(*dtype)
                 : wire == v1::DTYPE_UNSPECIFIED ? "none"
                                                 : absl::StrCat("the unknown value ", wire));
}

// Checks a request's tensors, and fills in its Segment.
class TensorChecker {
 public:
  TensorChecker(const Fields& header, const Payloads& payloads, Segment& segment)
      : header_(header), payloads_(payloads), segment_(segment) {}

  // The tensor must be there, with from `columns` to `most_columns`. The first one checked gives T.
  absl::Status Check(int field, Rows& rows, const std::vector<DType>& dtypes, int columns,
                     int most_columns = 0) {
    const auto* descriptor = Fields::GetDescriptor()->FindFieldByNumber(field);
    const auto& reflection = *Fields::GetReflection();
    if (!reflection.HasField(header_, descriptor)) {
      return Invalid(descriptor->name(), ": it is required");
    }
    const auto& tensor = static_cast<const v1::Tensor&>(reflection.GetMessage(header_, descriptor));
    const auto check = [&] {
      EXPERTD_ASSIGN_OR_RETURN(rows.dtype, CheckDType(tensor.dtype(), dtypes));
      const std::span shape = SpanOf(tensor.shape());
      if (shape.size() != 2 || (knows_tokens_ && shape[0] != segment_.tokens) ||
          shape[1] < columns || shape[1] > std::max(columns, most_columns)) {
        return Invalid("expected the shape [", knows_tokens_ ? absl::StrCat(segment_.tokens) : "T",
                       ", ", columns, most_columns > 0 ? absl::StrCat(" to ", most_columns) : "",
                       "], got ", ShapeText(shape));
      }
      EXPERTD_RETURN_IF_ERROR(CheckByteCount(rows.dtype, shape, payloads_.SizeOf(field)));
      segment_.tokens = static_cast<int>(shape[0]);
      rows.width = static_cast<int>(shape[1]);
      knows_tokens_ = true;
      return absl::OkStatus();
    };
    const absl::Status status = check();
    return status.ok() ? status : About(descriptor->name(), status);
  }

 private:
  const Fields& header_;
  const Payloads& payloads_;
  Segment& segment_;
  bool knows_tokens_ = false;
};

bool IsPartial(const v1::DescribeResponse& model) {
  return model.experts_held() < model.num_experts();
}

absl::Status CheckAddressing(const Fields& header, const v1::DescribeResponse& model) {
  // A field from a later version could change the result, so it is not ignored.
  if (const auto& unknown = Fields::GetReflection()->GetUnknownFields(header); !unknown.empty()) {
    return Invalid("field number ", unknown.field(0).number(),
                   " is unknown to expertd " EXPERTD_VERSION);
  }
  if (!header.fingerprint().empty() && header.fingerprint() != model.fingerprint()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "fingerprint: this server holds the checkpoint ", model.fingerprint(),
        ", and the request expects ", absl::CEscape(header.fingerprint().substr(0, 64))));
  }
  if (header.cancel()) return Invalid("cancel: it applies only on a stream");
  if (!(header.timeout_seconds() >= 0)) {
    return Invalid("timeout_seconds: expected 0 or more, got ", header.timeout_seconds());
  }
  if (!header.has_layer()) return Invalid("layer: it is required");
  if (!std::ranges::binary_search(SpanOf(model.layers()), header.layer())) {
    return absl::NotFoundError(absl::StrCat("layer ", header.layer(),
                                            " is not held here; the layers held are ",
                                            RangesText(SpanOf(model.layers()))));
  }
  if (IsPartial(model) && !header.allow_partial()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "allow_partial: it is not set, and this server holds only experts ",
        RangeText(model.first_expert(), model.experts_held()), " of ", model.num_experts()));
  }
  return absl::OkStatus();
}

absl::StatusOr<Given> WhatIsGiven(const Fields& header) {
  const bool ids = header.has_topk_ids();
  const bool logits = header.has_router_logits();
  if (header.has_topk_weights()) {
    if (ids && !logits) return Given::kIdsAndWeights;
    return Invalid("topk_weights: expected topk_ids beside it, and no router_logits");
  }
  if (header.routed_only()) return Invalid("routed_only: it needs topk_ids and topk_weights");
  if (logits) return ids ? Given::kLogitsAndIds : Given::kLogits;
  if (ids) return Invalid("topk_ids: expected topk_weights or router_logits beside it");
  return Given::kNothing;
}

absl::Status CheckInputs(const Fields& header, const v1::DescribeResponse& model,
                         TensorChecker& tensors, Request& request) {
  Segment& whole = request.whole;
  const int width =
      header.routed_only() && model.latent_size() > 0 ? model.latent_size() : model.hidden_size();
  EXPERTD_RETURN_IF_ERROR(
      tensors.Check(Fields::kHiddenStatesFieldNumber, whole.input, kInputTypes, width));
  if (whole.input.dtype == DType::kF8E4M3) {
    EXPERTD_RETURN_IF_ERROR(tensors.Check(Fields::kHiddenScalesFieldNumber, whole.input_scales,
                                          {DType::kF32}, CeilDiv(width, kFp8Group)));
  } else if (header.has_hidden_scales()) {
    return Invalid("hidden_scales: expected none, since hidden_states is not F8_E4M3");
  }
  if (model.needs_router_input() && request.kind.given == Given::kNothing) {
    return tensors.Check(Fields::kRouterInputFieldNumber, whole.router_input, kFloats, width);
  }
  if (!header.has_router_input()) return absl::OkStatus();
  return Invalid("router_input: expected none, since ",
                 model.needs_router_input() ? "the request brings the router's results"
                                            : "this model's router reads hidden_states");
}

absl::Status CheckRoutes(const Fields& header, const v1::DescribeResponse& model,
                         TensorChecker& tensors, Request& request) {
  BatchKind& kind = request.kind;
  if (kind.has_logits()) {
    EXPERTD_RETURN_IF_ERROR(tensors.Check(Fields::kRouterLogitsFieldNumber, request.whole.logits,
                                          kFloats, model.num_experts()));
  }
  Rows sent = {.width = model.top_k()};
  if (kind.has_ids()) {
    EXPERTD_RETURN_IF_ERROR(
        tensors.Check(Fields::kTopkIdsFieldNumber, sent, {DType::kI32, DType::kI64}, 1, kMaxTopK));
  }
  kind.top_k = sent.width;
  if (kind.has_ids() || header.return_routing()) {
    request.whole.ids = {.dtype = DType::kI32, .width = kind.top_k};
    request.whole.weights = {.dtype = DType::kF32, .width = kind.top_k};
  }
  if (kind.given != Given::kIdsAndWeights) return absl::OkStatus();
  return tensors.Check(Fields::kTopkWeightsFieldNumber, sent, kFloats, kind.top_k);
}

}  // namespace

absl::StatusOr<Request> ValidateForward(const Fields& header, const Payloads& payloads,
                                        const v1::DescribeResponse& model) {
  EXPERTD_RETURN_IF_ERROR(CheckAddressing(header, model));
  Request request = {.kind = {.layer = header.layer(), .routed_only = header.routed_only()},
                     .call_tokens = header.call_tokens()};
  EXPERTD_ASSIGN_OR_RETURN(request.kind.given, WhatIsGiven(header));
  TensorChecker tensors(header, payloads, request.whole);
  EXPERTD_RETURN_IF_ERROR(CheckInputs(header, model, tensors, request));
  EXPERTD_RETURN_IF_ERROR(CheckRoutes(header, model, tensors, request));

  const Rows& input = request.whole.input;
  absl::StatusOr<DType> output_type = DefaultOutputType(input.dtype, IsPartial(model));
  if (header.output_dtype() != v1::DTYPE_UNSPECIFIED) {
    output_type = CheckDType(header.output_dtype(), kFloats);
    EXPERTD_RETURN_IF_ERROR(About("output_dtype", output_type.status()));
  }
  request.whole.output = {.dtype = *output_type, .width = input.width};
  return request;
}

}  // namespace expertd
