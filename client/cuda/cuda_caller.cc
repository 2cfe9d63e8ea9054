// The stream's side of a call. relay.h has the protocol.
#include "expertd/cuda_caller.h"

#include <type_traits>
#include <utility>
#include <vector>

#include "base/status.h"
#include "client/cuda/driver.h"
#include "client/cuda/relay.h"
#include "client/optional_inputs.h"
#include "client/pieces.h"
#include "client/public_status.h"

namespace expertd {
namespace {

using cuda::Copy;
using cuda::Driver;
using cuda::Relay;

// Up to this size of hidden states, asking for a buffer would be much of what a call costs.
constexpr std::size_t kOwnBufferInputBytes = 128 << 10;

static_assert(1 + kOptionalInputs.size() <= cuda::kMaxCopies, "one launch copies all the inputs");

template <typename Call, typename Visitor>
void ForEachTensor(Call& call, const Visitor& visit) {
  visit(call.hidden_states);
  for (const OptionalInput& input : kOptionalInputs) {
    if (auto& tensor = call.*input.tensor) visit(*tensor);
  }
  visit(call.output);
  if (!call.routes_used) return;
  visit(call.routes_used->ids);
  visit(call.routes_used->weights);
}

// A tensor's room in a buffer. Each starts on a cache line of the GPU.
std::size_t RoomFor(std::size_t bytes) {
  constexpr std::size_t kAlignment = 128;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

std::size_t BufferBytes(const ForwardCall& call) {
  std::size_t bytes = 0;
  ForEachTensor(call, [&](const auto& tensor) { bytes += RoomFor(tensor.bytes.size()); });
  return bytes;
}

struct Copies {
  std::vector<Copy> inputs;
  std::vector<Copy> outputs;
};

// Points the call's tensors into `buffer`, and returns the copies between there and the GPU.
Copies MoveTo(const cuda::PinnedMemory& buffer, ForwardCall& call) {
  Copies copies;
  std::size_t offset = 0;
  ForEachTensor(call, [&]<typename View>(View& tensor) {
    const std::size_t bytes = tensor.bytes.size();
    const auto on_gpu = reinterpret_cast<cuda::DeviceAddress>(tensor.bytes.data());
    const cuda::DeviceAddress on_host = buffer.on_device + offset;
    if constexpr (std::is_same_v<View, MutableTensorView>) {
      copies.outputs.push_back({.to = on_gpu, .from = on_host, .bytes = bytes});
    } else {
      copies.inputs.push_back({.to = on_host, .from = on_gpu, .bytes = bytes});
    }
    tensor.bytes = buffer.bytes.subspan(offset, bytes);
    offset += RoomFor(bytes);
  });
  return copies;
}

absl::Status EnqueueExchange(const Driver& driver, void* stream, cuda::DeviceAddress phase,
                             const Copies& copies) {
  EXPERTD_RETURN_IF_ERROR(driver.Run(stream, copies.inputs));
  EXPERTD_RETURN_IF_ERROR(driver.Signal(stream, phase, Relay::kReady, Relay::kAnswered));
  return driver.Run(stream, copies.outputs);
}

absl::Status EnqueueCall(std::shared_ptr<CudaCaller::Sender> sender, const ForwardCall& call,
                         void* stream) {
  EXPERTD_RETURN_IF_ERROR(Pieces::Of(call, /*stripes=*/false).status());
  EXPERTD_ASSIGN_OR_RETURN(const Driver* const driver, Driver::Get());
  EXPERTD_ASSIGN_OR_RETURN(Relay* const relay, Relay::Of(*driver, stream));
  EXPERTD_ASSIGN_OR_RETURN(void* const graph, driver->CapturingGraph(stream));
  const bool shared = graph == nullptr || call.hidden_states.bytes.size() > kOwnBufferInputBytes;
  EXPERTD_ASSIGN_OR_RETURN(Relay::Ticket* const ticket, relay->Take(BufferBytes(call), shared));
  ticket->sender = std::move(sender);
  ticket->call = call;
  const Copies copies = MoveTo(ticket->buffer->memory, ticket->call);
  const cuda::DeviceAddress phase = ticket->phase_on_device;
  if (graph != nullptr) {
    const auto retire = [](void* done) {
      *static_cast<Relay::Ticket*>(done)->phase = Relay::kRetired;
    };
    EXPERTD_RETURN_IF_ERROR(driver->TieToGraph(graph, retire, ticket));
  }
  if (!shared) return EnqueueExchange(*driver, stream, phase, copies);

  absl::Status status = driver->Signal(stream, phase, Relay::kWantsBuffer, Relay::kHasBuffer);
  if (status.ok()) status = EnqueueExchange(*driver, stream, phase, copies);
  // Whatever has failed, the buffer must be given back.
  status.Update(driver->Signal(stream, phase, graph != nullptr ? Relay::kIdle : Relay::kRetired));
  return status;
}

}  // namespace

CudaCaller::CudaCaller(std::shared_ptr<const Client> client, Filler filler)
    : sender_(std::make_shared<Sender>(std::move(client), filler)) {}

Status CudaCaller::Enqueue(const ForwardCall& call, void* stream) const {
  return ToPublic(EnqueueCall(sender_, call, stream));
}

Status CudaCaller::TakeFailure() const { return sender_->TakeFailure(); }

}  // namespace expertd
