#include "client/local/local_request.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "model/layer_spec.h"

namespace expertd {
namespace {

using Response = v1::ForwardResponse;

constexpr std::array<int, 3> kOutputFields = {
    Response::kOutputFieldNumber, Response::kTopkIdsFieldNumber, Response::kTopkWeightsFieldNumber};

std::int64_t RoomFor(std::int64_t bytes) { return RoundUp(bytes, local::kTensorAlignment); }

}  // namespace

std::unique_ptr<LocalRequest> LocalRequest::Reserve(const std::shared_ptr<LocalLink>& link,
                                                    std::span<const OutgoingTensor> inputs,
                                                    const Outputs& outputs) {
  constexpr int kRouteTensors = 4;  // Ids and weights, each way.
  std::int64_t bytes = RoomFor(outputs.output_bytes) + kRouteTensors * RoomFor(outputs.route_bytes);
  for (const OutgoingTensor& input : inputs) bytes += RoomFor(std::ssize(input.data));
  const std::optional<LocalLink::Seat> seat = link->Reserve(bytes);
  return std::unique_ptr<LocalRequest>(seat ? new LocalRequest(link, *seat, outputs) : nullptr);
}

local::Place LocalRequest::Stage(std::int64_t bytes) {
  return {.region = seat_.staging.number,
          .offset = std::exchange(staged_bytes_, staged_bytes_ + RoomFor(bytes)),
          .bytes = static_cast<std::uint64_t>(bytes)};
}

std::span<std::byte> LocalRequest::StagedAt(const local::Place& place) const {
  return seat_.staging.bytes.subspan(place.offset, place.bytes);
}

local::Place LocalRequest::PlaceInput(const OutgoingTensor& input) {
  const std::span data = BytesOf(input);
  if (const auto block = SharedBlock::Holding(data)) {
    if (const auto place = link_->PlaceIn(*block, data)) return *place;
  }
  const local::Place place = Stage(std::ssize(data));
  std::ranges::copy(data, StagedAt(place).begin());
  return place;
}

void LocalRequest::PlaceOutputs(std::span<const OutgoingTensor> inputs, local::Request& request) {
  // A server can write after its call has been given up. Then the block must be renewed, which is
  // safe only if it holds nothing but this output.
  auto block = SharedBlock::Holding(outputs_.whole_destination);
  const bool is_alone = block && block->bytes().size() == outputs_.whole_destination.size() &&
                        std::ranges::none_of(inputs, [&](const OutgoingTensor& input) {
                          return SharedBlock::Holding(BytesOf(input)) == block;
                        });
  const auto in_place = is_alone ? link_->PlaceIn(*block, outputs_.destination) : std::nullopt;
  if (in_place) written_block_ = std::move(block);
  for (std::size_t i = 0; i < kOutputFields.size(); ++i) {
    const bool direct = i == 0 && in_place;
    local::Place place =
        direct ? *in_place : Stage(i == 0 ? outputs_.output_bytes : outputs_.route_bytes);
    place.field = kOutputFields[i];
    request.outputs[i] = place;
    rooms_[i] = direct ? outputs_.destination : StagedAt(place);
  }
}

void LocalRequest::Send(v1::ForwardRequest header, std::span<const OutgoingTensor> inputs,
                        OnReply on_reply) {
  local::Request& request = link_->RequestAt(seat_);
  request.inputs = {};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    request.inputs.at(i) = PlaceInput(inputs[i]);
    request.inputs[i].field = inputs[i].field;
    Describe(inputs[i], header);
  }
  PlaceOutputs(inputs, request);
  // One that does not fit is left unwritten, and the server refuses its size.
  request.header.size = header.ByteSizeLong();
  header.SerializeToArray(request.header.bytes.data(), request.header.bytes.size());
  link_->Send(seat_, [this, on_reply = std::move(on_reply)](const auto& response) {
    if (!response.ok()) return on_reply(response.status());
    absl::StatusOr<Reply> reply = Read(**response);
    server_is_done_ = !absl::IsInternal(reply.status());  // A device that hangs may yet go on.
    on_reply(std::move(reply));
  });
}

absl::StatusOr<Reply> LocalRequest::Read(const local::Response& response) const {
  Reply reply;
  const local::Header& header = response.header;
  const std::size_t size = std::min<std::size_t>(header.size, header.bytes.size());
  if (!reply.header.ParseFromArray(header.bytes.data(), static_cast<int>(size))) {
    return absl::DataLossError("the slot holds no valid reply");
  }
  EXPERTD_RETURN_IF_ERROR(StatusOf(reply.header));
  for (std::size_t i = 0; i < kOutputFields.size(); ++i) {
    const std::size_t bytes = std::min<std::size_t>(response.output_bytes[i], rooms_[i].size());
    reply.payloads.Add(kOutputFields[i], rooms_[i].first(bytes));
  }
  return reply;
}

}  // namespace expertd
