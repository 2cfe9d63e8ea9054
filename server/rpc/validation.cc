#include "server/rpc/validation.h"

#include <algorithm>
#include <span>
#include <string>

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

absl::StatusOr<DType> CheckDType(v1::DType wire, bool floating) {
  const std::optional<DType> dtype = FromWire(wire);
  if (dtype && IsFloat(*dtype) == floating) return *dtype;
  return Invalid("expected the dtype ", floating ? "BF16, F16 or F32" : "I32 or I64", ", got ",
                 dtype                           ? DTypeText(*dtype)
                 : wire == v1::DTYPE_UNSPECIFIED ? "none"
                                                 : absl::StrCat("the unknown value ", wire));
}

// What a tensor must be. A negative number of rows stands for any.
struct Expected {
  bool floating = true;
  std::int64_t rows = -1;
  std::int64_t least_columns = 0;
  std::int64_t most_columns = 0;
};

absl::Status CheckMatrix(const v1::Tensor& tensor, std::int64_t bytes, const Expected& expected) {
  EXPERTD_ASSIGN_OR_RETURN(const DType dtype, CheckDType(tensor.dtype(), expected.floating));
  const std::span shape = SpanOf(tensor.shape());
  if (shape.size() == 2 && (expected.rows < 0 || shape[0] == expected.rows) &&
      shape[1] >= expected.least_columns && shape[1] <= expected.most_columns) {
    return CheckByteCount(dtype, shape, bytes);
  }
  return Invalid("expected the shape [", expected.rows < 0 ? "T" : absl::StrCat(expected.rows),
                 ", ", expected.least_columns,
                 expected.most_columns > expected.least_columns
                     ? absl::StrCat(" to ", expected.most_columns)
                     : "",
                 "], got ", ShapeText(shape));
}

absl::Status CheckAddressing(const Fields& header, const v1::DescribeResponse& model) {
  // A field from a later version could change the result, so it is not ignored.
  if (const auto& unknown = Fields::GetReflection()->GetUnknownFields(header); !unknown.empty()) {
    return Invalid("field number ", unknown.field(0).number(),
                   " is unknown to expertd " EXPERTD_VERSION);
  }
  if (!header.fingerprint().empty() && header.fingerprint() != model.fingerprint()) {
    return absl::FailedPreconditionError(
        absl::StrCat("fingerprint: this server holds the checkpoint ", model.fingerprint(),
                     ", and the request expects ", OneLine(header.fingerprint().substr(0, 64))));
  }
  if (!header.has_layer()) return Invalid("layer: it is required");
  if (!std::ranges::binary_search(SpanOf(model.layers()), header.layer())) {
    return absl::NotFoundError(absl::StrCat("layer ", header.layer(),
                                            " is not held here; the layers held are ",
                                            RangesText(SpanOf(model.layers()))));
  }
  return absl::OkStatus();
}

// Gives the caller's K.
absl::StatusOr<int> CheckRoutes(const Fields& header, const Payloads& payloads, int tokens) {
  if (header.has_topk_ids() != header.has_topk_weights()) {
    return Invalid("topk_ids and topk_weights: expected both or neither, got only ",
                   header.has_topk_ids() ? "topk_ids" : "topk_weights");
  }
  EXPERTD_RETURN_IF_ERROR(About(
      "topk_ids",
      CheckMatrix(
          header.topk_ids(), payloads.SizeOf(Fields::kTopkIdsFieldNumber),
          {.floating = false, .rows = tokens, .least_columns = 1, .most_columns = kMaxTopK})));
  const int top_k = static_cast<int>(header.topk_ids().shape(1));
  EXPERTD_RETURN_IF_ERROR(
      About("topk_weights",
            CheckMatrix(header.topk_weights(), payloads.SizeOf(Fields::kTopkWeightsFieldNumber),
                        {.rows = tokens, .least_columns = top_k, .most_columns = top_k})));
  return top_k;
}

}  // namespace

absl::StatusOr<Request> ValidateForward(const Fields& header, const Payloads& payloads,
                                        const v1::DescribeResponse& model) {
  EXPERTD_RETURN_IF_ERROR(CheckAddressing(header, model));
  if (!header.has_hidden_states()) return Invalid("hidden_states: it is required");
  const v1::Tensor& input = header.hidden_states();
  EXPERTD_RETURN_IF_ERROR(About(
      "hidden_states",
      CheckMatrix(input, payloads.SizeOf(Fields::kHiddenStatesFieldNumber),
                  {.least_columns = model.hidden_size(), .most_columns = model.hidden_size()})));
  const absl::StatusOr<DType> output_type = CheckDType(
      header.output_dtype() == v1::DTYPE_UNSPECIFIED ? input.dtype() : header.output_dtype(), true);
  EXPERTD_RETURN_IF_ERROR(About("output_dtype", output_type.status()));

  Request request = {.kind = {.layer = header.layer(),
                              .caller_routes = header.has_topk_ids() || header.has_topk_weights(),
                              .top_k = model.top_k()},
                     .whole = {.tokens = static_cast<int>(input.shape(0)),
                               .input_type = static_cast<DType>(input.dtype()),
                               .output_type = *output_type}};
  if (request.kind.caller_routes) {
    EXPERTD_ASSIGN_OR_RETURN(request.kind.top_k,
                             CheckRoutes(header, payloads, request.whole.tokens));
  }
  return request;
}

}  // namespace expertd
