// Fuzzes a request's way from gRPC's slices to the engine, and its reply's way back.
#include <memory>
#include <string_view>
#include <vector>

#include "inference/inference.pb.h"
#include "server/rpc/experts_codec.h"
#include "server/rpc/inference_codec.h"
#include "tests/fuzz/request_examples.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;
using Fields = v1::ForwardRequest;

constexpr int kPoolBytes = 4096;  // Some requests are too large for it.

grpc::ByteBuffer Cut(std::string_view wire, std::size_t slice_bytes) {
  std::vector<grpc::Slice> slices(1);  // Empty ones are legal.
  for (; !wire.empty(); slice_bytes += slice_bytes / 8 + 1) {
    const std::string_view piece = wire.substr(0, slice_bytes);
    slices.emplace_back(piece.data(), piece.size());
    wire.remove_prefix(piece.size());
  }
  return {slices.data(), slices.size()};
}

std::string DataOf(const ScatteredBytes& bytes) {
  std::string data(bytes.size(), '\0');
  bytes.CopyTo(data.data());
  return data;
}

std::string DataOf(const std::optional<SentTensor>& tensor) {
  return tensor ? DataOf(tensor->data) : "";
}

bool Parse(std::string_view wire, pb::Message& message) {
  return message.ParseFromArray(wire.data(), static_cast<int>(wire.size()));
}

template <typename Message>
Message ParseReply(const grpc::ByteBuffer& buffer) {
  grpc::Slice wire;
  Message reply;
  Require(buffer.DumpToSingleSlice(&wire).ok() &&
              reply.ParseFromArray(wire.begin(), static_cast<int>(wire.size())),
          "protobuf reads the reply");
  return reply;
}

void CompareWithProtobuf(const Fields& header, const Payloads& payloads, Fields parsed) {
  std::vector<const pb::FieldDescriptor*> fields;
  Fields::GetReflection()->ListFields(parsed, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->message_type() != v1::Tensor::descriptor()) continue;
    auto& tensor =
        static_cast<v1::Tensor&>(*Fields::GetReflection()->MutableMessage(&parsed, field));
    Require(DataOf(payloads.At({field->number()})) == tensor.data(),
            "a tensor's data is what protobuf reads");
    tensor.clear_data();
  }
  Require(header.SerializeAsString() == parsed.SerializeAsString(),
          "the header is what protobuf reads");
}

void CompareWithProtobuf(const DecodedInfer& infer, const inference::ModelInferRequest& parsed) {
  for (int index = 0; const auto& input : parsed.inputs()) {
    std::string values = infer.form.typed ? "" : parsed.raw_input_contents(index++);
    const auto append = [&](const auto& numbers) {
      for (const auto& n : numbers) values.append(reinterpret_cast<const char*>(&n), sizeof n);
    };
    append(input.contents().int_contents());
    append(input.contents().int64_contents());
    append(input.contents().fp32_contents());
    const auto tensor = std::ranges::find(kCallInputs, input.name(), &CallInput::name)->tensor;
    Require(DataOf(infer.call.*tensor) == values, "an input's values are what protobuf reads");
  }
}

// AddressSanitizer sees the pool as one block, so the bounds within it are checked here.
void CheckRows(AdmittedCall& admitted, const LayerCall& call, const ServedModel& model,
               const BufferPool& pool) {
  Segment& whole = admitted.request.whole;
  const std::byte* end = admitted.buffer.get();
  for (const Rows* rows : whole.all_rows()) {
    if (!*rows) continue;
    Require(rows->data >= end, "no two tensors overlap");
    end = rows->Row(whole.tokens);
  }
  Require(end - admitted.buffer.get() <= pool.bytes_in_use(), "the tensors lie in their buffer");
  for (const auto& [rows, sent] : {std::pair(whole.input, &call.hidden_states),
                                   {whole.input_scales, &call.hidden_scales},
                                   {whole.router_input, &call.router_input},
                                   {whole.logits, &call.router_logits}}) {
    Require(std::string_view(rows.Row<char>(0), rows.BytesOf(whole.tokens)) == DataOf(*sent),
            "the engine gets the bytes sent");
  }
  const BatchKind& kind = admitted.request.kind;
  Require(kind.top_k >= 1 && kind.top_k <= kMaxTopK, "K is in range");
  for (int slot = 0; kind.has_ids() && slot < whole.tokens * kind.top_k; ++slot) {
    const std::int32_t id = whole.ids.Row<std::int32_t>(0)[slot];
    Require(id >= kNoExpert && id < model.spec.num_experts, "every id is in range");
  }
}

absl::StatusOr<AdmittedCall> AdmitAndCheck(const absl::StatusOr<LayerCall>& call,
                                           const ServedModel& model) {
  if (!call.ok()) return call.status();
  static const auto pool = std::make_shared<BufferPool>(
      HostMemory(static_cast<std::byte*>(std::calloc(kPoolBytes, 1)), std::free), kPoolBytes);
  Require(pool->bytes_in_use() == 0, "every buffer returns");
  absl::StatusOr<AdmittedCall> admitted = Admit(*call, model, *pool, 0);
  if (admitted.ok()) CheckRows(*admitted, *call, model, *pool);
  return admitted;
}

bool ServeForward(std::string_view wire, const grpc::ByteBuffer& message,
                  const ServedModel& model) {
  Fields header;
  const absl::StatusOr<Payloads> payloads = Payloads::Decode(message, header);
  if (!payloads.ok()) return false;
  if (Fields parsed; Parse(wire, parsed)) CompareWithProtobuf(header, *payloads, parsed);
  const absl::StatusOr<AdmittedCall> admitted =
      AdmitAndCheck(DecodeForward(header, *payloads), model);
  const auto reply = ParseReply<v1::ForwardResponse>(EncodeForwardReply(
      header.id(), admitted.value_or(AdmittedCall()), {.status = admitted.status()}));
  Require(reply.id() == header.id() && reply.code() == admitted.status().raw_code(),
          "the reply is this call's");
  if (!admitted.ok()) return false;
  Require(std::ranges::equal(reply.output().shape(), header.hidden_states().shape()),
          "the output has the input's shape");
  return true;
}

bool ServeInfer(std::string_view wire, const grpc::ByteBuffer& message, const ServedModel& model) {
  const absl::StatusOr<DecodedInfer> infer = DecodeInfer(message, model);
  if (!infer.ok()) return false;
  if (inference::ModelInferRequest parsed; Parse(wire, parsed)) CompareWithProtobuf(*infer, parsed);
  const absl::StatusOr<AdmittedCall> admitted = AdmitAndCheck(infer->call, model);
  if (!admitted.ok()) return false;
  const auto reply =
      ParseReply<inference::ModelInferResponse>(EncodeInferReply(infer->form, *admitted, {}));
  Require(reply.outputs_size() == std::ssize(infer->form.outputs), "the reply has every output");
  return true;
}

// Whether the request is accepted.
bool Serve(std::string_view input) {
  if (input.size() < kPrefixBytes) return false;
  const std::string_view wire = input.substr(kPrefixBytes);
  const pb::LogSilencer quiet;
  const auto serve = IsInfer(input[0]) ? ServeInfer : ServeForward;
  return serve(wire, Cut(wire, static_cast<std::uint8_t>(input[1])), ModelOf(input[0]));
}

}  // namespace
}  // namespace expertd

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  expertd::Dice dice(1);
  int accepted = 0;
  for (int trial = 0; trial < 100; ++trial) accepted += expertd::Serve(ExampleRequest(dice, true));
  expertd::Require(accepted >= 80, "most examples are accepted");
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  expertd::Dice dice(seed);
  if (!dice.OneIn(10)) return LLVMFuzzerMutate(data, size, max_size);
  return expertd::Emit(ExampleRequest(dice, dice.OneIn(2)), data, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  expertd::Serve({reinterpret_cast<const char*>(data), size});
  return 0;
}
