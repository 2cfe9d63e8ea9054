#include "server/rpc/experts_codec.h"

#include <string>
#include <vector>

#include "base/pushback.h"
#include "base/status.h"
#include "server/rpc/reply_slice.h"

namespace expertd {
namespace {

using Fields = v1::ForwardRequest;

absl::StatusOr<DType> DecodeDType(const char* field, v1::DType wire) {
  if (const std::optional<DType> dtype = FromWire(wire)) return *dtype;
  return Invalid(field, ": expected a dtype, got ",
                 wire == v1::DTYPE_UNSPECIFIED ? "none" : absl::StrCat("the unknown value ", wire));
}

absl::Status DecodeTensors(const Fields& header, const Payloads& payloads, LayerCall& call) {
  static const auto fields = [] {
    std::vector<const google::protobuf::FieldDescriptor*> found;
    found.reserve(kCallInputs.size());
    for (const CallInput& input : kCallInputs) {
      found.push_back(Fields::GetDescriptor()->FindFieldByName(input.name));
    }
    return found;
  }();
  const google::protobuf::Reflection& reflection = *Fields::GetReflection();
  for (std::size_t i = 0; i < kCallInputs.size(); ++i) {
    if (!reflection.HasField(header, fields[i])) continue;
    const auto& sent = static_cast<const v1::Tensor&>(reflection.GetMessage(header, fields[i]));
    EXPERTD_ASSIGN_OR_RETURN(const DType dtype, DecodeDType(kCallInputs[i].name, sent.dtype()));
    call.*kCallInputs[i].tensor = {.dtype = dtype,
                                   .shape = {sent.shape().begin(), sent.shape().end()},
                                   .data = payloads.At({fields[i]->number()})};
  }
  return absl::OkStatus();
}

}  // namespace

v1::DescribeResponse DescriptionOf(const ServedModel& model) {
  const LayerSpec& spec = model.spec;
  v1::DescribeResponse description;
  description.set_version(EXPERTD_VERSION);
  description.set_model_name(model.name);
  description.mutable_model_layers()->Add(model.all_layers.begin(), model.all_layers.end());
  description.set_family(model.family);
  description.set_fingerprint(model.fingerprint);
  description.set_device(model.device);
  description.mutable_layers()->Add(model.layers.begin(), model.layers.end());
  description.set_hidden_size(spec.hidden_size);
  description.set_expert_width(spec.expert_width);
  description.set_num_experts(spec.num_experts);
  description.set_top_k(spec.top_k);
  description.set_compute_dtype(ToWire(spec.compute_type));
  description.set_max_batch_tokens(model.max_batch_tokens);
  description.set_max_message_bytes(model.max_message_bytes);
  description.set_max_top_k(kMaxTopK);
  description.set_first_expert(model.experts.first);
  description.set_experts_held(model.experts.count);
  description.set_latent_size(spec.latent_size);
  description.set_shared_width(spec.shared_width);
  description.set_needs_router_input(spec.router.separate_input);
  description.mutable_formats()->Add(model.formats.begin(), model.formats.end());
  description.set_weight_bytes(model.weight_bytes);
  description.set_numerics(model.numerics);
  description.mutable_options()->Add(model.options.begin(), model.options.end());
  description.set_digest(model.digest);
  for (const auto& [layer, parts] : model.layer_digests) {
    v1::LayerDigest& digest = *description.add_layer_digests();
    digest.set_layer(layer);
    digest.mutable_parts()->Add(parts.begin(), parts.end());
  }
  return description;
}

absl::StatusOr<LayerCall> DecodeForward(const Fields& header, const Payloads& payloads) {
  // A field from a later version could change the result, so it is not ignored.
  if (const auto& unknown = Fields::GetReflection()->GetUnknownFields(header); !unknown.empty()) {
    return Invalid("field number ", unknown.field(0).number(),
                   " is unknown to expertd " EXPERTD_VERSION);
  }
  if (header.cancel()) return Invalid("cancel: it applies only on a stream");
  LayerCall call = {.fingerprint = header.fingerprint(),
                    .digest = header.digest(),
                    .numerics = header.numerics(),
                    .return_routing = header.return_routing(),
                    .routed_only = header.routed_only(),
                    .allow_partial = header.allow_partial(),
                    .timeout_seconds = header.timeout_seconds(),
                    .call_tokens = header.call_tokens(),
                    .call_id = header.call_id()};
  if (header.has_layer()) call.layer = header.layer();
  if (header.output_dtype() != v1::DTYPE_UNSPECIFIED) {
    EXPERTD_ASSIGN_OR_RETURN(call.output_dtype, DecodeDType("output_dtype", header.output_dtype()));
  }
  EXPERTD_RETURN_IF_ERROR(DecodeTensors(header, payloads, call));
  return call;
}

ForwardReply ReplyOf(std::uint64_t id, const AdmittedCall& call, const Outcome& outcome) {
  using Response = v1::ForwardResponse;
  ForwardReply reply;
  auto& [header, tensors] = reply;
  header.set_id(id);
  if (!outcome.status.ok()) {
    header.set_code(outcome.status.raw_code());
    header.set_error(std::string(outcome.status.message()));
    if (const auto delay = PushbackOf(outcome.status)) header.set_retry_pushback_ms(delay->count());
    return reply;
  }
  header.set_queue_seconds(Seconds(outcome.queue_time));
  header.set_compute_seconds(Seconds(outcome.compute_time));
  header.set_batch_tokens(outcome.batch_tokens);
  const Segment& whole = call.request.whole;
  const auto send = [&](int field, const Rows& rows) {
    tensors.push_back({field, rows.dtype, {whole.tokens, rows.width}, SliceOf(call, rows)});
  };
  send(Response::kOutputFieldNumber, whole.output);
  if (call.return_routing) {
    send(Response::kTopkIdsFieldNumber, whole.ids);
    send(Response::kTopkWeightsFieldNumber, whole.weights);
  }
  return reply;
}

grpc::ByteBuffer EncodeForwardReply(std::uint64_t id, const AdmittedCall& call,
                                    const Outcome& outcome) {
  const ForwardReply reply = ReplyOf(id, call, outcome);
  return Encode(reply.header, reply.tensors);
}

}  // namespace expertd
