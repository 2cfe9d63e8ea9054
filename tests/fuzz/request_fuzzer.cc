// Fuzzes a request's way from gRPC's slices to the engine, and its reply's way back.
//
// An input is a byte that picks the model, a byte that sizes the slices, and the message.
#include <memory>
#include <string_view>
#include <vector>

#include "kernels/formats.h"
#include "server/rpc/forward.h"
#include "tests/fuzz/fuzzing.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;
using Fields = v1::ForwardRequest;

constexpr int kPrefixBytes = 2;
constexpr int kPoolBytes = 4096;  // Some requests are too large for it.

v1::DescribeResponse ModelOf(std::uint8_t bits) {
  v1::DescribeResponse model;
  model.set_fingerprint("0123456789abcdef");
  for (const int layer : {0, 1, 3}) model.add_layers(layer);
  model.set_num_experts(4);
  model.set_top_k(2);
  model.set_hidden_size((bits & 1) != 0 ? kFp8Group + 1 : 3);
  model.set_latent_size((bits & 2) != 0 ? 2 : 0);
  model.set_needs_router_input((bits & 4) != 0);
  model.set_experts_held((bits & 8) != 0 ? 2 : 4);
  return model;
}

grpc::ByteBuffer Cut(std::string_view wire, std::size_t slice_bytes) {
  std::vector<grpc::Slice> slices(1);  // Empty ones are legal.
  for (; !wire.empty(); slice_bytes += slice_bytes / 8 + 1) {
    const std::string_view piece = wire.substr(0, slice_bytes);
    slices.emplace_back(piece.data(), piece.size());
    wire.remove_prefix(piece.size());
  }
  return {slices.data(), slices.size()};
}

void CompareWithProtobuf(const Fields& header, const Payloads& payloads, Fields parsed) {
  std::vector<const pb::FieldDescriptor*> fields;
  Fields::GetReflection()->ListFields(parsed, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    auto& tensor =
        static_cast<v1::Tensor&>(*Fields::GetReflection()->MutableMessage(&parsed, field));
    std::string data(payloads.SizeOf(field->number()), '\0');
    payloads.CopyTo(field->number(), data.data());
    Require(data == tensor.data(), "a tensor's data is what protobuf reads");
    tensor.clear_data();
  }
  Require(header.SerializeAsString() == parsed.SerializeAsString(),
          "the header is what protobuf reads");
}

// AddressSanitizer sees the pool as one block, so the bounds within it are checked here.
void CheckRows(DecodedForward& forward, const Fields& sent, const v1::DescribeResponse& model,
               const BufferPool& pool) {
  Segment& whole = forward.request.whole;
  const std::byte* end = forward.buffer.get();
  for (const Rows* rows : whole.all_rows()) {
    if (!*rows) continue;
    Require(rows->data >= end, "no two tensors overlap");
    end = rows->Row(whole.tokens);
  }
  Require(end - forward.buffer.get() <= pool.bytes_in_use(), "the tensors lie in their buffer");
  for (const auto& [rows, tensor] : {std::pair(whole.input, &sent.hidden_states()),
                                     {whole.input_scales, &sent.hidden_scales()},
                                     {whole.router_input, &sent.router_input()},
                                     {whole.logits, &sent.router_logits()}}) {
    Require(std::string_view(rows.Row<char>(0), rows.BytesOf(whole.tokens)) == tensor->data(),
            "the engine gets the bytes sent");
  }
  const BatchKind& kind = forward.request.kind;
  Require(kind.top_k >= 1 && kind.top_k <= kMaxTopK, "K is in range");
  for (int slot = 0; kind.has_ids() && slot < whole.tokens * kind.top_k; ++slot) {
    const std::int32_t id = whole.ids.Row<std::int32_t>(0)[slot];
    Require(id >= kNoExpert && id < model.num_experts(), "every id is in range");
  }
}

void CheckReply(const Fields& sent, const DecodedForward& forward, const absl::Status& status) {
  grpc::Slice wire;
  v1::ForwardResponse reply;
  Require(EncodeReply(sent.id(), forward, {.status = status}).DumpToSingleSlice(&wire).ok() &&
              reply.ParseFromArray(wire.begin(), static_cast<int>(wire.size())),
          "protobuf reads the reply");
  Require(reply.id() == sent.id() && reply.code() == status.raw_code(), "the reply is this call's");
  Require(!status.ok() || std::ranges::equal(reply.output().shape(), sent.hidden_states().shape()),
          "the output has the input's shape");
}

// Whether the request is accepted.
bool Serve(std::string_view input) {
  static const auto pool = std::make_shared<BufferPool>(
      HostMemory(static_cast<std::byte*>(std::calloc(kPoolBytes, 1)), std::free), kPoolBytes);
  Require(pool->bytes_in_use() == 0, "every buffer returns");
  if (input.size() < kPrefixBytes) return false;
  const std::string_view wire = input.substr(kPrefixBytes);
  const pb::LogSilencer quiet;
  Fields header;
  const auto payloads = Payloads::Decode(Cut(wire, static_cast<std::uint8_t>(input[1])), header);
  if (!payloads.ok()) return false;
  Fields sent;
  const bool both_accept = sent.ParseFromArray(wire.data(), static_cast<int>(wire.size()));
  if (both_accept) CompareWithProtobuf(header, *payloads, sent);

  const v1::DescribeResponse model = ModelOf(input[0]);
  absl::StatusOr<DecodedForward> forward = DecodeForward(header, *payloads, model, *pool, 0);
  if (forward.ok() && both_accept) CheckRows(*forward, sent, model, *pool);
  CheckReply(header, forward.value_or(DecodedForward()), forward.status());
  return forward.ok();
}

Fields ValidRequest(const v1::DescribeResponse& model, Dice& dice) {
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
  request.set_layer(dice.Pick(model.layers()));
  request.set_allow_partial(true);
  request.set_return_routing(dice.OneIn(2));
  if (dice.OneIn(2)) request.set_fingerprint(model.fingerprint());
  if (dice.OneIn(2)) request.set_output_dtype(ToWire(any_float()));
  if (dice.OneIn(2)) request.set_timeout_seconds(1);
  if (kind.given == Given::kIdsAndWeights) {
    request.set_routed_only(dice.OneIn(2));
    fill(request.mutable_topk_weights(), any_float(), kind.top_k);
  }
  const int width =
      request.routed_only() && model.latent_size() > 0 ? model.latent_size() : model.hidden_size();
  const bool fp8 = dice.OneIn(4);
  fill(request.mutable_hidden_states(), fp8 ? DType::kF8E4M3 : any_float(), width);
  if (fp8) fill(request.mutable_hidden_scales(), DType::kF32, CeilDiv(width, kFp8Group));
  if (kind.has_logits()) fill(request.mutable_router_logits(), any_float(), model.num_experts());
  if (kind.has_ids()) {
    fill(request.mutable_topk_ids(), dice.Pick({DType::kI32, DType::kI64}), kind.top_k);
  }
  if (kind.given == Given::kNothing && model.needs_router_input()) {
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

std::string Example(Dice& dice, bool valid) {
  const std::string prefix = {static_cast<char>(dice.Below(16)), static_cast<char>(dice.Below(64))};
  Fields request = ValidRequest(ModelOf(prefix[0]), dice);
  if (!valid) ChangeATensor(request, dice);
  return prefix + request.SerializeAsString();
}

}  // namespace
}  // namespace expertd

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  expertd::Dice dice(1);
  int accepted = 0;
  for (int trial = 0; trial < 100; ++trial) accepted += expertd::Serve(expertd::Example(dice, true));
  expertd::Require(accepted >= 80,
                   "the valid examples are accepted, unless they overfill the pool");
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  expertd::Dice dice(seed);
  if (!dice.OneIn(10)) return LLVMFuzzerMutate(data, size, max_size);
  return expertd::Emit(expertd::Example(dice, dice.OneIn(2)), data, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  expertd::Serve({reinterpret_cast<const char*>(data), size});
  return 0;
}
