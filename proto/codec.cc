#include "proto/codec.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <array>
#include <string>

#include "base/status.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;

static_assert(static_cast<int>(DType::kBF16) == v1::DTYPE_BF16 &&
              static_cast<int>(DType::kF16) == v1::DTYPE_F16 &&
              static_cast<int>(DType::kF32) == v1::DTYPE_F32 &&
              static_cast<int>(DType::kI32) == v1::DTYPE_I32 &&
              static_cast<int>(DType::kI64) == v1::DTYPE_I64 &&
              static_cast<int>(DType::kF8E4M3) == v1::DTYPE_F8_E4M3);

// Far above any real header. It bounds the time and memory that a hostile one can cost.
constexpr int kMaxHeaderBytes = 16 << 10;

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// The tag and length that introduce a length-delimited field.
std::string FieldPrefix(int field, std::size_t length) {
  std::array<std::uint8_t, 16> bytes = {};
  std::uint8_t* end =
      pb::io::CodedOutputStream::WriteTagToArray(field << 3 | kDelimited, bytes.data());
  end = pb::io::CodedOutputStream::WriteVarint64ToArray(length, end);
  return {bytes.data(), end};
}

}  // namespace

std::optional<DType> FromWire(v1::DType dtype) {
  if (dtype == v1::DTYPE_UNSPECIFIED || !v1::DType_IsValid(dtype)) return std::nullopt;
  return static_cast<DType>(dtype);
}

grpc::ByteBuffer Encode(const pb::Message& header, std::span<const OutgoingTensor> tensors) {
  std::vector<grpc::Slice> slices;
  slices.emplace_back(header.SerializeAsString());
  for (const OutgoingTensor& tensor : tensors) {
    v1::Tensor description;
    description.set_dtype(ToWire(tensor.dtype));
    description.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    const std::string start = description.SerializeAsString() +
                              FieldPrefix(v1::Tensor::kDataFieldNumber, tensor.data.size());
    slices.emplace_back(FieldPrefix(tensor.field, start.size() + tensor.data.size()) + start);
    slices.push_back(tensor.data);
  }
  return {slices.data(), slices.size()};
}

// Walks a message's fields, copying them into a header but for tensors' data, whose place it notes.
class Payloads::Splitter {
 public:
  Splitter(Payloads& payloads, pb::io::CodedInputStream& input)
      : payloads_(payloads), input_(input) {}

  // Reads the fields of `type` up to position `end`. Inside a tensor, `owner` is its field number.
  // NOLINTNEXTLINE(misc-no-recursion): a tensor holds no tensor, so this goes one level down.
  bool Split(const pb::Descriptor& type, int end, int owner, std::string& header) {
    while (input_.CurrentPosition() < end) {
      const int start = input_.CurrentPosition();
      const std::uint32_t tag = input_.ReadTag();
      const int number = static_cast<int>(tag >> 3);
      const bool delimited = (tag & 7) == kDelimited;
      const std::optional<int> size = ReadUpToBody(tag & 7, end);
      if (number == 0 || !size) return false;
      const Range body = {.begin = input_.CurrentPosition(), .size = *size};
      if (!Spend(body.begin - start)) return false;

      const pb::FieldDescriptor* field = type.FindFieldByNumber(number);
      if (delimited && field != nullptr && field->message_type() == v1::Tensor::descriptor()) {
        std::string tensor;
        if (!Split(*field->message_type(), body.begin + body.size, number, tensor)) return false;
        header += FieldPrefix(number, tensor.size()) + tensor;
        continue;
      }
      if (delimited && owner != 0 && number == v1::Tensor::kDataFieldNumber) {
        payloads_.ranges_[owner] = body;  // The last one counts, as in protobuf.
      } else {
        if (!Spend(body.size)) return false;
        const Range whole = {.begin = start, .size = body.begin + body.size - start};
        header.resize(header.size() + whole.size);
        payloads_.Copy(whole, &header[header.size() - whole.size]);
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
  int budget_ = kMaxHeaderBytes;
};

absl::StatusOr<Payloads> Payloads::Decode(const grpc::ByteBuffer& buffer, pb::Message& header) {
  Payloads payloads;
  if (!buffer.Dump(&payloads.slices_).ok()) return Invalid("the call carried no readable message");
  grpc::ByteBuffer joined(payloads.slices_.data(), payloads.slices_.size());
  grpc::ProtoBufferReader reader(&joined);
  pb::io::CodedInputStream input(&reader);
  Splitter splitter(payloads, input);
  std::string text;
  const pb::Descriptor& type = *header.GetDescriptor();
  if (splitter.Split(type, static_cast<int>(joined.Length()), 0, text) &&
      header.ParseFromString(text)) {
    return payloads;
  }
  if (splitter.over_budget()) {
    return Invalid("the message has over ", kMaxHeaderBytes, " bytes that are not tensor data");
  }
  return Invalid("the message is not a valid ", type.full_name());
}

Payloads::Range Payloads::RangeOf(int field) const {
  const auto found = ranges_.find(field);
  return found == ranges_.end() ? Range() : found->second;
}

void Payloads::Copy(Range range, void* out) const {
  auto* next = static_cast<std::uint8_t*>(out);
  for (auto slice = slices_.begin(); range.size > 0; ++slice) {
    const int size = static_cast<int>(slice->size());
    const int skipped = std::min(range.begin, size);
    const int taken = std::min(range.size, size - skipped);
    next = std::copy_n(slice->begin() + skipped, taken, next);
    range = {.begin = range.begin - skipped, .size = range.size - taken};
  }
}

}  // namespace expertd
