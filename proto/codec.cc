#include "proto/codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include "base/pushback.h"
#include "base/status.h"
#include "proto/inflate.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;

static_assert(static_cast<int>(DType::kBF16) == v1::DTYPE_BF16 &&
                  static_cast<int>(DType::kF16) == v1::DTYPE_F16 &&
                  static_cast<int>(DType::kF32) == v1::DTYPE_F32 &&
                  static_cast<int>(DType::kI32) == v1::DTYPE_I32 &&
                  static_cast<int>(DType::kI64) == v1::DTYPE_I64 &&
                  static_cast<int>(DType::kF8E4M3) == v1::DTYPE_F8_E4M3,
              "ToWire and FromWire cast between the two");

// Far above any real header. It bounds the time and memory that a hostile one can cost.
constexpr int kMaxHeaderBytes = 16 << 10;

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// A field's tag has its wire type in the low bits, and its number above them.
constexpr int kWireTypeBits = 3;
constexpr std::uint32_t kWireTypeMask = (1 << kWireTypeBits) - 1;

// How a value of `field` is written when it is not packed.
WireType WireTypeOfOne(const pb::FieldDescriptor& field) {
  using Field = pb::FieldDescriptor;
  switch (field.type()) {
    case Field::TYPE_DOUBLE:
    case Field::TYPE_FIXED64:
    case Field::TYPE_SFIXED64:
      return kFixed64;
    case Field::TYPE_FLOAT:
    case Field::TYPE_FIXED32:
    case Field::TYPE_SFIXED32:
      return kFixed32;
    case Field::TYPE_BYTES:
    case Field::TYPE_MESSAGE:
    case Field::TYPE_STRING:
      return kDelimited;
    default:
      return kVarint;
  }
}

void SetDTypeAndShape(const OutgoingTensor& tensor, v1::Tensor& description) {
  description.set_dtype(ToWire(tensor.dtype));
  description.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
}

}  // namespace

std::string FieldPrefix(int field, std::size_t length) {
  std::array<std::uint8_t, 16> bytes = {};
  std::uint8_t* end =
      pb::io::CodedOutputStream::WriteTagToArray(field << kWireTypeBits | kDelimited, bytes.data());
  end = pb::io::CodedOutputStream::WriteVarint64ToArray(length, end);
  return {bytes.data(), end};
}

std::optional<DType> FromWire(v1::DType dtype) {
  if (dtype == v1::DTYPE_UNSPECIFIED || !v1::DType_IsValid(dtype)) return std::nullopt;
  return static_cast<DType>(dtype);
}

absl::Status StatusOf(const v1::ForwardResponse& header) {
  absl::Status status(static_cast<absl::StatusCode>(header.code()), header.error());
  if (!header.has_retry_pushback_ms()) return status;
  return WithPushback(status, std::chrono::milliseconds(header.retry_pushback_ms()));
}

void Describe(const OutgoingTensor& tensor, pb::Message& header) {
  const pb::FieldDescriptor* const field = header.GetDescriptor()->FindFieldByNumber(tensor.field);
  SetDTypeAndShape(
      tensor, static_cast<v1::Tensor&>(*header.GetReflection()->MutableMessage(&header, field)));
}

grpc::ByteBuffer Encode(const pb::Message& header, std::span<const OutgoingTensor> tensors) {
  std::vector<grpc::Slice> slices;
  slices.emplace_back(header.SerializeAsString());
  for (const OutgoingTensor& tensor : tensors) {
    v1::Tensor description;
    SetDTypeAndShape(tensor, description);
    const std::string start = description.SerializeAsString() +
                              FieldPrefix(v1::Tensor::kDataFieldNumber, tensor.data.size());
    slices.emplace_back(FieldPrefix(tensor.field, start.size() + tensor.data.size()) + start);
    slices.push_back(tensor.data);
  }
  return {slices.data(), slices.size()};
}

// Walks a message's fields. Those that hold tensor data stay where they are, and it notes their
// place. All others are copied into the header.
class Payloads::Splitter {
 public:
  Splitter(Payloads& payloads, pb::io::CodedInputStream& input, IsData is_data)
      : payloads_(payloads), input_(input), is_data_(is_data) {}

  // Reads the fields of `type` up to position `end`. `outer` has no field in the outermost message.
  // NOLINTNEXTLINE(misc-no-recursion): it goes only as deep as the message's definition.
  bool Split(const pb::Descriptor& type, int end, Place outer, std::string& header) {
    while (input_.CurrentPosition() < end) {
      const int start = input_.CurrentPosition();
      const std::uint32_t tag = input_.ReadTag();
      const int after_tag = input_.CurrentPosition();
      const int number = static_cast<int>(tag >> kWireTypeBits);
      const std::uint32_t wire_type = tag & kWireTypeMask;
      const bool delimited = wire_type == kDelimited;
      const std::optional<int> size = ReadUpToBody(wire_type, end);
      if (number == 0 || !size) return false;
      const Range body = {.begin = input_.CurrentPosition(), .size = *size};
      if (!Spend(body.begin - start)) return false;

      const pb::FieldDescriptor* field = type.FindFieldByNumber(number);
      const bool known = field != nullptr && (delimited || wire_type == WireTypeOfOne(*field));
      Place place = {.field = outer.field, .index = outer.index, .leaf = number};
      if (known && outer.field == 0) {
        place = {
            .field = number, .index = field->is_repeated() ? seen_[number]++ : 0, .leaf = number};
      }
      if (known && field->message_type() != nullptr) {
        std::string inner;
        if (!Split(*field->message_type(), body.begin + body.size, place, inner)) return false;
        header += FieldPrefix(number, inner.size()) + inner;
        continue;
      }
      if (known && is_data_(*field)) {
        // As in protobuf, the last bytes count, and numbers add up, whether packed or one by one.
        if (!field->is_packable()) {
          std::erase_if(payloads_.parts_, [&](const auto& part) { return part.first == place; });
          header += FieldPrefix(number, 0);
        }
        const int begin = delimited ? body.begin : after_tag;
        payloads_.parts_.emplace_back(place, Range{begin, body.begin + body.size - begin});
      } else {
        if (!Spend(body.size)) return false;
        ScatteredBytes whole;
        payloads_.Append({.begin = start, .size = body.begin + body.size - start}, whole);
        header.resize(header.size() + whole.size());
        whole.CopyTo(&header[header.size() - whole.size()]);
      }
      if (!input_.Skip(body.size)) return false;
    }
    return true;
  }

  bool over_budget() const { return budget_ < 0; }

 private:
  // Reads a field's varint or length, and gives the count of its bytes that remain before `end`.
  std::optional<int> ReadUpToBody(std::uint32_t wire_type, int end) {
    std::uint64_t size = 0;
    if (wire_type == kFixed32 || wire_type == kFixed64) {
      size = wire_type == kFixed32 ? 4 : 8;
    } else if ((wire_type != kVarint && wire_type != kDelimited) || !input_.ReadVarint64(&size)) {
      return std::nullopt;
    }
    if (wire_type == kVarint) size = 0;
    const std::int64_t room = end - input_.CurrentPosition();
    if (room < 0 || size > static_cast<std::uint64_t>(room)) return std::nullopt;
    return static_cast<int>(size);
  }

  bool Spend(int bytes) {
    budget_ -= bytes;
    return !over_budget();
  }

  Payloads& payloads_;
  pb::io::CodedInputStream& input_;
  const IsData is_data_;
  std::map<int, int> seen_;  // The elements so far of each outermost repeated field.
  int budget_ = kMaxHeaderBytes;
};

bool Payloads::IsTensorData(const pb::FieldDescriptor& field) {
  return field.containing_type() == v1::Tensor::descriptor() &&
         field.number() == v1::Tensor::kDataFieldNumber;
}

absl::StatusOr<Payloads> Payloads::Decode(const grpc::ByteBuffer& buffer, pb::Message& header,
                                          IsData is_data) {
  Payloads payloads;
  EXPERTD_ASSIGN_OR_RETURN(payloads.slices_, InflatedSlices(buffer, kMaxMessageBytes));
  grpc::ByteBuffer joined(payloads.slices_.data(), payloads.slices_.size());
  grpc::ProtoBufferReader reader(&joined);
  pb::io::CodedInputStream input(&reader);
  Splitter splitter(payloads, input, is_data);
  std::string text;
  const pb::Descriptor& type = *header.GetDescriptor();
  if (splitter.Split(type, static_cast<int>(joined.Length()), {}, text) &&
      header.ParseFromString(text)) {
    return payloads;
  }
  if (splitter.over_budget()) {
    return Invalid("the message has over ", kMaxHeaderBytes, " bytes that are not tensor data");
  }
  return Invalid("the message is not a valid ", type.full_name());
}

ScatteredBytes Payloads::At(Place place) const {
  ScatteredBytes bytes;
  const auto outside =
      std::ranges::find(outside_, place.field, [](const auto& entry) { return entry.first; });
  if (outside != outside_.end()) bytes.Append(outside->second);
  for (const auto& [where, range] : parts_) {
    if (where == place) Append(range, bytes);
  }
  return bytes;
}

void Payloads::Append(Range range, ScatteredBytes& bytes) const {
  for (auto slice = slices_.begin(); range.size > 0; ++slice) {
    const int size = static_cast<int>(slice->size());
    const int skipped = std::min(range.begin, size);
    const int taken = std::min(range.size, size - skipped);
    if (taken > 0) bytes.Append(std::as_bytes(std::span(slice->begin() + skipped, taken)));
    range = {.begin = range.begin - skipped, .size = range.size - taken};
  }
}

}  // namespace expertd
