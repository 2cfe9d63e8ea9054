#include "server/rpc/inference_codec.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "server/rpc/inference_models.h"
#include "server/rpc/reply_slice.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;
using Contents = inference::InferTensorContents;
using InferRequest = inference::ModelInferRequest;
using InferResponse = inference::ModelInferResponse;
using Parameter = inference::InferParameter;
using Place = Payloads::Place;

constexpr auto kOutputs = std::to_array<InferReplyForm::Output>({
    {"output", &Segment::output},
    {"topk_ids", &Segment::ids},
    {"topk_weights", &Segment::weights},
});

// Of ModelInferRequest and the messages inside it.
bool IsData(const pb::FieldDescriptor& field) {
  return field.containing_type() == Contents::descriptor() ||
         field.type() == pb::FieldDescriptor::TYPE_BYTES;
}

absl::Status UnknownParameter(const std::string& name, const char* known) {
  return Invalid("the parameter ", Quoted(name), " is not supported; ",
                 absl::StartsWith(name, "shared_memory") ? "send tensors in the message" : known);
}

absl::Status RefuseParameters(const pb::Map<std::string, Parameter>& parameters) {
  if (parameters.empty()) return absl::OkStatus();
  return UnknownParameter(parameters.begin()->first, "a tensor takes none");
}

absl::Status ReadParameter(const std::string& name, const Parameter& value, LayerCall& call) {
  const auto expect = [&](Parameter::ParameterChoiceCase kind) {
    if (value.parameter_choice_case() == kind) return absl::OkStatus();
    return Invalid(name, ": expected the value in ",
                   Parameter::descriptor()->FindFieldByNumber(kind)->name());
  };
  const auto read_bool = [&](bool& field) {
    field = value.bool_param();
    return expect(Parameter::kBoolParam);
  };
  const auto read_string = [&](std::string& field) {
    field = value.string_param();
    return expect(Parameter::kStringParam);
  };
  if (name == "routed_only") return read_bool(call.routed_only);
  if (name == "allow_partial") return read_bool(call.allow_partial);
  if (name == "fingerprint") return read_string(call.fingerprint);
  if (name == "digest") return read_string(call.digest);
  if (name == "numerics") return read_string(call.numerics);
  if (name == "timeout") {  // In microseconds, as Triton's clients send it.
    call.timeout_seconds = static_cast<double>(value.int64_param()) / 1e6;
    return expect(Parameter::kInt64Param);
  }
  if (name == "output_dtype") {
    EXPERTD_RETURN_IF_ERROR(expect(Parameter::kStringParam));
    const absl::StatusOr<Datatype> type = DatatypeNamed(value.string_param());
    if (type.ok()) call.output_dtype = type->dtype;
    return About(name, type.status());
  }
  // Triton's C++ client always sends it. It concerns only streams.
  if (name == "triton_enable_empty_final_response") return absl::OkStatus();
  return UnknownParameter(
      name,
      "the parameters are allow_partial, digest, fingerprint, numerics, output_dtype, "
      "routed_only and timeout");
}

absl::Status ReadOutputs(const InferRequest& request, DecodedInfer& infer) {
  auto& outputs = infer.form.outputs;
  for (const auto& wanted : request.outputs()) {
    const std::string& name = wanted.name();
    const auto* output = std::ranges::find(kOutputs, name, &InferReplyForm::Output::name);
    if (output == kOutputs.end()) {
      return Invalid("there is no output ", Quoted(name),
                     "; the outputs are output, topk_ids and topk_weights");
    }
    if (std::ranges::contains(outputs, name, &InferReplyForm::Output::name)) {
      return Invalid(name, ": the output is asked for twice");
    }
    EXPERTD_RETURN_IF_ERROR(About(name, RefuseParameters(wanted.parameters())));
    if (output != kOutputs.begin()) infer.call.return_routing = true;
    outputs.push_back(*output);
  }
  if (outputs.empty()) outputs.push_back(kOutputs.front());
  return absl::OkStatus();
}

// Turns varints into raw values. These are up to 8 times as large, so they are counted first.
absl::StatusOr<std::vector<std::byte>> WidenIds(const ScatteredBytes& varints, DType dtype,
                                                const Shape& shape) {
  std::vector<std::uint8_t> packed(varints.size());
  varints.CopyTo(packed.data());
  const std::int64_t size = SizeOf(dtype);
  const std::int64_t bytes = size * std::ranges::count_if(packed, [](int b) { return b < 0x80; });
  EXPERTD_RETURN_IF_ERROR(CheckByteCount(dtype, shape, bytes));
  if (bytes > kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("as raw values it would pass the limit of ",
                                                     kMaxMessageBytes,
                                                     " bytes a message; send fewer tokens"));
  }
  std::vector<std::byte> raw(bytes);
  pb::io::CodedInputStream input(packed.data(), static_cast<int>(packed.size()));
  for (std::int64_t done = 0; !input.ExpectAtEnd(); done += size) {
    std::uint64_t id = 0;
    if (!input.ReadVarint64(&id)) return Invalid("the contents are not valid integers");
    std::memcpy(raw.data() + done, &id, size);
  }
  return raw;
}

// Where input `index` has its values, which must be nowhere else.
absl::StatusOr<Place> FindValues(const InferRequest& request, int index, const Datatype& type,
                                 const Payloads& payloads) {
  const bool raw = request.raw_input_contents_size() > 0;
  const pb::Descriptor& contents = *Contents::descriptor();
  for (int i = 0; i < contents.field_count(); ++i) {
    const pb::FieldDescriptor& field = *contents.field(i);
    if (payloads.At({InferRequest::kInputsFieldNumber, index, field.number()}).size() == 0) {
      continue;
    }
    if (raw) return Invalid("expected no ", field.name(), " beside raw_input_contents");
    if (field.number() == type.typed_field) continue;
    return Invalid("expected ", type.name, " values in ",
                   type.typed_field == 0
                       ? "raw_input_contents"
                       : std::string(contents.FindFieldByNumber(type.typed_field)->name()),
                   ", got ", field.name());
  }
  constexpr int kRaw = InferRequest::kRawInputContentsFieldNumber;
  return raw ? Place{kRaw, index, kRaw}
             : Place{InferRequest::kInputsFieldNumber, index, type.typed_field};
}

// Makes input `index` that tensor of the call, with its leading dimensions as one.
absl::Status ReadInput(const InferRequest& request, int index, const CallInput& as,
                       DecodedInfer& infer) {
  const auto& input = request.inputs(index);
  std::optional<SentTensor>& tensor = infer.call.*as.tensor;
  if (tensor) return Invalid("the input is given twice");
  EXPERTD_RETURN_IF_ERROR(RefuseParameters(input.parameters()));
  EXPERTD_ASSIGN_OR_RETURN(const Datatype type, DatatypeNamed(input.datatype()));
  EXPERTD_ASSIGN_OR_RETURN(const Place place, FindValues(request, index, type, infer.payloads));

  const Shape shape(input.shape().begin(), input.shape().end());
  if (shape.empty()) return Invalid("expected a shape of one dimension or more, got []");
  const Shape leading(shape.begin(), shape.end() - 1);
  if (index == 0) infer.form.leading = leading;
  if (leading != infer.form.leading) {
    return Invalid("expected the leading dimensions ", ShapeText(infer.form.leading), " of ",
                   request.inputs(0).name(), ", got the shape ", ShapeText(shape));
  }
  const bool integers = type.dtype == DType::kI32 || type.dtype == DType::kI64;
  if (integers && as.tensor != &LayerCall::topk_ids) {
    return Invalid("expected a floating-point datatype, got ", type.name);
  }
  const ScatteredBytes values = infer.payloads.At(place);
  SentTensor& sent = tensor.emplace();
  if (integers && infer.form.typed) {
    EXPERTD_ASSIGN_OR_RETURN(infer.typed_ids, WidenIds(values, type.dtype, shape));
    sent.data.Append(infer.typed_ids);
  } else {  // Packed floats are raw values already.
    EXPERTD_RETURN_IF_ERROR(CheckByteCount(type.dtype, shape, values.size()));
    sent.data = values;
  }
  sent.dtype = type.dtype;
  sent.shape = {std::ranges::fold_left(leading, std::int64_t{1}, std::multiplies()), shape.back()};
  return absl::OkStatus();
}

absl::Status ReadInputs(const InferRequest& request, DecodedInfer& infer) {
  const int raw = request.raw_input_contents_size();
  if (raw > 0 && raw != request.inputs_size()) {
    return Invalid("raw_input_contents: expected one for each of the ", request.inputs_size(),
                   " inputs, got ", raw, "; raw and typed contents cannot be mixed");
  }
  infer.form.typed = raw == 0;
  for (int index = 0; index < request.inputs_size(); ++index) {
    const std::string& name = request.inputs(index).name();
    const auto* input = std::ranges::find(kCallInputs, name, &CallInput::name);
    if (input == kCallInputs.end()) {
      return Invalid("there is no input ", Quoted(name),
                     "; the inputs are hidden_states, hidden_scales, router_input, router_logits, "
                     "topk_ids and topk_weights");
    }
    EXPERTD_RETURN_IF_ERROR(About(name, ReadInput(request, index, *input, infer)));
  }
  return absl::OkStatus();
}

// Appends an element of `outputs`, and for a raw reply one of `raw_output_contents`.
void AppendOutput(InferResponse::InferOutputTensor tensor, DType dtype, bool typed,
                  grpc::Slice data, std::vector<grpc::Slice>& slices) {
  if (typed && dtype == DType::kI32) {
    const auto* ids = reinterpret_cast<const std::int32_t*>(data.begin());
    const std::span all(ids, data.size() / sizeof *ids);
    tensor.mutable_contents()->mutable_int_contents()->Add(all.begin(), all.end());
    data = {};
  }
  std::string start = tensor.SerializeAsString();
  if (typed && dtype == DType::kF32) {
    const std::string floats = FieldPrefix(Contents::kFp32ContentsFieldNumber, data.size());
    start += FieldPrefix(InferResponse::InferOutputTensor::kContentsFieldNumber,
                         floats.size() + data.size()) +
             floats;
  }
  start.insert(
      0, FieldPrefix(InferResponse::kOutputsFieldNumber, start.size() + (typed ? data.size() : 0)));
  if (!typed) start += FieldPrefix(InferResponse::kRawOutputContentsFieldNumber, data.size());
  slices.emplace_back(start);
  slices.push_back(std::move(data));
}

}  // namespace

absl::StatusOr<DecodedInfer> DecodeInfer(const grpc::ByteBuffer& message, const ServedModel& held) {
  InferRequest request;
  DecodedInfer infer;
  EXPERTD_ASSIGN_OR_RETURN(infer.payloads, Payloads::Decode(message, request, IsData));
  EXPERTD_ASSIGN_OR_RETURN(infer.call.layer,
                           LayerOfModel(request.model_name(), request.model_version(), held));
  infer.form.model_name = request.model_name();
  infer.form.id = request.id();
  for (const auto& [name, value] : request.parameters()) {
    EXPERTD_RETURN_IF_ERROR(ReadParameter(name, value, infer.call));
  }
  EXPERTD_RETURN_IF_ERROR(ReadOutputs(request, infer));
  EXPERTD_RETURN_IF_ERROR(ReadInputs(request, infer));
  return infer;
}

grpc::ByteBuffer EncodeInferReply(const InferReplyForm& form, const AdmittedCall& call,
                                  const Outcome& outcome) {
  InferResponse header;
  header.set_model_name(form.model_name);
  header.set_model_version(kModelVersion);
  header.set_id(form.id);
  auto& parameters = *header.mutable_parameters();
  constexpr auto kMicrosecond = std::chrono::microseconds(1);
  parameters["queue_us"].set_int64_param(outcome.queue_time / kMicrosecond);
  parameters["compute_us"].set_int64_param(outcome.compute_time / kMicrosecond);
  parameters["batch_tokens"].set_int64_param(outcome.batch_tokens);
  std::vector<grpc::Slice> slices = {grpc::Slice(header.SerializeAsString())};

  const Segment& whole = call.request.whole;
  const bool typed = form.typed && std::ranges::all_of(form.outputs, [&](const auto& output) {
                       return DatatypeOf((whole.*output.rows).dtype).typed_field != 0;
                     });
  for (const auto& output : form.outputs) {
    const Rows& rows = whole.*output.rows;
    InferResponse::InferOutputTensor tensor;
    tensor.set_name(output.name);
    tensor.set_datatype(DatatypeOf(rows.dtype).name);
    tensor.mutable_shape()->Add(form.leading.begin(), form.leading.end());
    tensor.add_shape(rows.width);
    AppendOutput(std::move(tensor), rows.dtype, typed, SliceOf(call, rows), slices);
  }
  return {slices.data(), slices.size()};
}

}  // namespace expertd
