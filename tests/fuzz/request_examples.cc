#include "tests/fuzz/request_examples.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/batch.h"
#include "model/formats.h"
#include "proto/codec.h"
#include "server/rpc/inference_models.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;
using Fields = v1::ForwardRequest;

Fields ValidRequest(const ServedModel& model, Dice& dice) {
  const int tokens = dice.Below(4);
  const auto fill = [&](v1::Tensor* tensor, DType dtype, int width) {
    tensor->set_dtype(ToWire(dtype));
    tensor->add_shape(tokens);
    tensor->add_shape(width);
    tensor->mutable_data()->assign(SizeOf(dtype) * tokens * width, dice.Pick({'\0', '\xFF'}));
  };
  const auto any_float = [&] { return dice.Pick({DType::kBF16, DType::kF16, DType::kF32}); };
  const BatchKind kind = {.given = static_cast<Given>(dice.Below(4)),
                          .top_k = dice.Pick({1, 2, kMaxTopK})};
  Fields request;
  request.set_layer(dice.Pick(model.layers));
  request.set_allow_partial(true);
  request.set_return_routing(dice.OneIn(2));
  if (dice.OneIn(2)) request.set_fingerprint(model.fingerprint);
  if (dice.OneIn(2)) request.set_digest(model.digest);
  if (dice.OneIn(2)) request.set_numerics(model.numerics);
  if (dice.OneIn(2)) request.set_output_dtype(ToWire(any_float()));
  if (dice.OneIn(2)) request.set_timeout_seconds(1);
  if (kind.given == Given::kIdsAndWeights) {
    request.set_routed_only(dice.OneIn(2));
    fill(request.mutable_topk_weights(), any_float(), kind.top_k);
  }
  const int width = request.routed_only() && model.spec.latent_size > 0 ? model.spec.latent_size
                                                                        : model.spec.hidden_size;
  const bool fp8 = dice.OneIn(4);
  fill(request.mutable_hidden_states(), fp8 ? DType::kF8E4M3 : any_float(), width);
  if (fp8) fill(request.mutable_hidden_scales(), DType::kF32, CeilDiv(width, kFp8Group));
  if (kind.has_logits()) fill(request.mutable_router_logits(), any_float(), model.spec.num_experts);
  if (kind.has_ids()) {
    fill(request.mutable_topk_ids(), dice.Pick({DType::kI32, DType::kI64}), kind.top_k);
  }
  if (kind.given == Given::kNothing && model.spec.router.separate_input) {
    fill(request.mutable_router_input(), any_float(), width);
  }
  return request;
}

// A change of bytes seldom makes a number longer, since the lengths around it must change too.
void ChangeATensor(Fields& request, Dice& dice) {
  const pb::Descriptor& type = *Fields::descriptor();
  const pb::FieldDescriptor* field = type.field(dice.Below(type.field_count()));
  if (field->message_type() != v1::Tensor::descriptor()) return;
  auto& tensor =
      static_cast<v1::Tensor&>(*Fields::GetReflection()->MutableMessage(&request, field));
  if (tensor.shape().empty() || dice.OneIn(3)) {
    tensor.mutable_data()->resize(dice.Below(64));
    return;
  }
  const std::uint64_t power = std::uint64_t{1} << dice.Below(64);
  const int axis = dice.Below(tensor.shape_size());
  const std::uint64_t extent = dice.Pick({power, power - 1, -power, power + tensor.shape(axis)});
  tensor.set_shape(axis, static_cast<std::int64_t>(extent));
}

// The same call in the Open Inference Protocol.
inference::ModelInferRequest AsInfer(const Fields& request, Dice& dice) {
  inference::ModelInferRequest infer;
  infer.set_model_name(absl::StrCat("layer_", request.layer()));
  auto& parameters = *infer.mutable_parameters();
  parameters["allow_partial"].set_bool_param(true);
  if (request.routed_only()) parameters["routed_only"].set_bool_param(true);
  if (dice.OneIn(4)) parameters["fingerprint"].set_string_param(request.fingerprint());
  if (dice.OneIn(4)) parameters["timeout"].set_int64_param(1000);
  if (dice.OneIn(4)) parameters["output_dtype"].set_string_param("FP32");
  for (const char* name : {"output", "topk_ids", "topk_weights"}) {
    if (dice.OneIn(2)) infer.add_outputs()->set_name(name);
  }
  const bool typed = dice.OneIn(2);
  std::vector<const pb::FieldDescriptor*> fields;
  Fields::GetReflection()->ListFields(request, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    const auto& tensor =
        static_cast<const v1::Tensor&>(Fields::GetReflection()->GetMessage(request, field));
    const DType dtype = FromWire(tensor.dtype()).value_or(DType::kF32);
    auto& input = *infer.add_inputs();
    input.set_name(field->name());
    input.set_datatype(DatatypeOf(dtype).name);
    *input.mutable_shape() = tensor.shape();
    const int count = static_cast<int>(tensor.data().size() / SizeOf(dtype));
    if (!typed) {
      infer.add_raw_input_contents(tensor.data());
    } else if (dtype == DType::kI32) {
      input.mutable_contents()->mutable_int_contents()->Resize(count, dice.Below(4) - 1);
    } else if (dtype == DType::kI64) {
      input.mutable_contents()->mutable_int64_contents()->Resize(count, dice.Below(4) - 1);
    } else {
      if (IsFloat(dtype)) input.set_datatype("FP32");
      input.mutable_contents()->mutable_fp32_contents()->Resize(count, 1);
    }
  }
  return infer;
}

}  // namespace

ServedModel ModelOf(std::uint8_t bits) {
  ServedModel model = {.fingerprint = "0123456789abcdef",
                       .layers = {0, 1, 3},
                       .experts = {.count = (bits & 8) != 0 ? 2 : 4},
                       .numerics = "cpu",
                       .max_message_bytes = kMaxMessageBytes,
                       .digest = "fedcba9876543210"};
  model.spec.num_experts = 4;
  model.spec.top_k = 2;
  model.spec.hidden_size = (bits & 1) != 0 ? kFp8Group + 1 : 3;
  model.spec.latent_size = (bits & 2) != 0 ? 2 : 0;
  model.spec.router.separate_input = (bits & 4) != 0;
  return model;
}

std::string ExampleRequest(Dice& dice, bool valid) {
  const std::string prefix = {static_cast<char>(dice.Below(32)), static_cast<char>(dice.Below(64))};
  Fields request = ValidRequest(ModelOf(prefix[0]), dice);
  if (!valid) ChangeATensor(request, dice);
  if (IsInfer(prefix[0])) return prefix + AsInfer(request, dice).SerializeAsString();
  return prefix + request.SerializeAsString();
}

}  // namespace expertd
