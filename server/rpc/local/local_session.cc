#include "server/rpc/local/local_session.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "net/unix_socket.h"
#include "server/rpc/experts_codec.h"

namespace expertd {
namespace {

using local::Notice;

// So that a caller that sends nothing else cannot keep the thread.
constexpr int kNoticesInATurn = 4;

RequestPath::Caller CallerAt(const FileDescriptor& socket) {
  ucred process = {};
  socklen_t size = sizeof process;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &process, &size);
  // Callers in other containers all have the process id 0.
  return {.peer = absl::StrCat("local:", socket.get(), " (process ", process.pid, ")"),
          .deadline = Clock::time_point::max()};
}

// A copy, which is what is checked and used: the caller can rewrite its own at any time.
local::Request TakeRequest(const local::Request& shared) {
  local::Request request;
  std::memcpy(&request, &shared, sizeof request);
  // Or the compiler could read the original again, in place of the copy.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return request;
}

void WriteHeader(v1::ForwardResponse& header, local::Header& out) {
  constexpr std::size_t kLongestError = 900;
  if (header.error().size() > kLongestError) header.mutable_error()->resize(kLongestError);
  const std::string bytes = header.SerializeAsString();
  out.size = bytes.copy(out.bytes.data(), out.bytes.size());
}

}  // namespace

LocalSession::LocalSession(FileDescriptor socket, RequestPath& path, CallerMemory& memory)
    : socket_(std::move(socket)), path_(path), memory_(memory), caller_(CallerAt(socket_)) {}

bool LocalSession::ReadNotices() {
  for (int i = 0; i < kNoticesInATurn; ++i) {
    Notice notice;
    FileDescriptor file;
    const Received received =
        ReceiveMessage(socket_, std::as_writable_bytes(std::span(&notice, 1)), file);
    if (received != Received::kMessage) return received == Received::kNothingYet;
    if (board_ != nullptr) board_->server.woken = 0;
    if (notice.kind == Notice::Kind::kWake) return true;
    if (notice.kind == Notice::Kind::kWithdraw) {
      regions_.erase(notice.region);
      continue;
    }
    if (notice.kind != Notice::Kind::kOffer) return false;
    const absl::Status status = Accept(notice, file);
    if (!status.ok() && !std::exchange(has_refused_, true)) {
      spdlog::warn("refused shared memory from {}, which can use gRPC instead: {}", caller_.peer,
                   OneLine(status.message()));
    }
    const auto answer = status.ok() ? Notice::Kind::kAccept : Notice::Kind::kRefuse;
    if (!Notify({.kind = answer, .region = notice.region})) return false;
  }
  return true;
}

absl::Status LocalSession::Accept(const Notice& offer, const FileDescriptor& file) {
  if (offer.version != local::kVersion) {
    return Invalid("it speaks version ", offer.version, ", and not ", local::kVersion);
  }
  EXPERTD_ASSIGN_OR_RETURN(Region region, memory_.Map(file, account_));
  if (offer.region != local::kBoardRegion) {
    regions_[offer.region] = std::move(region);
    return absl::OkStatus();
  }
  if (board_ != nullptr || region->bytes().size() != sizeof(local::Board)) {
    return Invalid("expected one board, of ", sizeof(local::Board), " bytes");
  }
  board_region_ = std::move(region);
  board_ = reinterpret_cast<local::Board*>(board_region_->bytes().data());
  return absl::OkStatus();
}

bool LocalSession::Notify(const Notice& notice) const {
  return SendMessage(socket_, std::as_bytes(std::span(&notice, 1)));
}

void LocalSession::SetPolling(bool polling) {
  if (board_ != nullptr) board_->server.polling = polling ? 1 : 0;
}

bool LocalSession::Scan() {
  bool any = false;
  for (int i = 0; board_ != nullptr && i < local::kSlots; ++i) {
    Slot& slot = slots_[i];
    if (slot.running) {
      if (board_->cancelled[i] == slot.sequence) slot.cancelled = true;
    } else if (const std::uint32_t requested = board_->requested[i]; requested != slot.sequence) {
      slot.sequence = requested;
      slot.running = true;
      slot.cancelled = board_->cancelled[i] == requested;
      Start(i);
      any = true;
    }
  }
  return any;
}

void LocalSession::End() {
  for (Slot& slot : slots_) slot.cancelled = true;
  shutdown(socket_.get(), SHUT_RDWR);
}

void LocalSession::Start(int slot) {
  Exchange exchange = {.slot = slot, .sequence = slots_[slot].sequence};
  const absl::StatusOr<LayerCall> call = Decode(TakeRequest(board_->slots[slot].request), exchange);
  path_.Run(/*loop=*/nullptr, caller_, call, slots_[slot].cancelled,
            std::bind_front(&LocalSession::Respond, shared_from_this(), std::move(exchange)));
}

absl::StatusOr<LayerCall> LocalSession::Decode(const local::Request& request,
                                               Exchange& exchange) const {
  v1::ForwardRequest header;
  if (request.header.size > request.header.bytes.size() ||
      !header.ParseFromArray(request.header.bytes.data(), static_cast<int>(request.header.size))) {
    return Invalid("the slot holds no valid request");
  }
  Payloads payloads;
  for (const local::Place& place : request.inputs) {
    if (place.field == 0) continue;
    EXPERTD_ASSIGN_OR_RETURN(const std::span data, Find(place, exchange));
    payloads.Add(static_cast<int>(place.field), data);
  }
  for (std::size_t i = 0; i < request.outputs.size(); ++i) {
    if (request.outputs[i].field == 0) continue;
    exchange.outputs[i].field = request.outputs[i].field;
    EXPERTD_ASSIGN_OR_RETURN(exchange.outputs[i].room, Find(request.outputs[i], exchange));
  }
  EXPERTD_ASSIGN_OR_RETURN(LayerCall call, DecodeForward(header, payloads));
  call.shared_output = exchange.outputs.front().room;
  return call;
}

absl::StatusOr<std::span<std::byte>> LocalSession::Find(const local::Place& place,
                                                        Exchange& exchange) const {
  const auto found = regions_.find(place.region);
  if (found == regions_.end()) return Invalid("there is no shared region ", place.region);
  const std::span region = found->second->bytes();
  if (place.offset % local::kTensorAlignment != 0 || place.offset > region.size() ||
      place.bytes > region.size() - place.offset) {
    return Invalid("expected an aligned place within a shared region of ", region.size(),
                   " bytes, got ", place.bytes, " bytes at ", place.offset);
  }
  if (std::cmp_greater(place.bytes, kMaxMessageBytes)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a tensor of ", place.bytes, " bytes is over the limit of ", kMaxMessageBytes));
  }
  if (!std::ranges::contains(exchange.regions, found->second)) {
    exchange.regions.push_back(found->second);
  }
  return region.subspan(place.offset, place.bytes);
}

void LocalSession::Respond(const Exchange& exchange, const AdmittedCall& call,
                           const Outcome& outcome) {
  local::Response& response = board_->slots[exchange.slot].response;
  ForwardReply reply = ReplyOf(/*id=*/0, call, outcome);
  response.output_bytes = {};
  for (const OutgoingTensor& tensor : reply.tensors) {
    const std::span data = BytesOf(tensor);
    const auto output = std::ranges::find(exchange.outputs, tensor.field, &Exchange::Output::field);
    if (output == exchange.outputs.end() || output->room.size() < data.size()) {
      reply.header = ReplyOf(0, call, {.status = Invalid("the reply has too little room")}).header;
      break;
    }
    if (data.data() != output->room.data())
      std::memmove(output->room.data(), data.data(), data.size());
    response.output_bytes[output - exchange.outputs.begin()] = data.size();
    Describe(tensor, reply.header);
  }
  WriteHeader(reply.header, response.header);
  slots_[exchange.slot].running = false;
  board_->answered[exchange.slot] = exchange.sequence;
  if (board_->client.Ring()) Notify({.kind = Notice::Kind::kWake});
}

}  // namespace expertd
