// Plain protobuf on the wire, without protobuf's copies of tensor data.
//
// A message is handled as a small header, which is the message less its tensors' `data`, and those
// bytes, which stay in gRPC's slices.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/scattered_bytes.h"
#include "expertd/tensor.h"
#include "expertd/v1/expertd.pb.h"

namespace expertd {

inline constexpr int kMaxMessageBytes = 256 << 20;

inline v1::DType ToWire(DType dtype) { return static_cast<v1::DType>(dtype); }

// Nothing for DTYPE_UNSPECIFIED, or a value that this build does not know.
std::optional<DType> FromWire(v1::DType dtype);

// The tag and length that introduce a length-delimited field.
std::string FieldPrefix(int field, std::size_t length);

struct OutgoingTensor {
  int field = 0;  // The number of a Tensor field that the header leaves unset.
  DType dtype = DType::kBF16;
  Shape shape;
  grpc::Slice data;
};

inline std::span<const std::byte> BytesOf(const OutgoingTensor& tensor) {
  return std::as_bytes(std::span(tensor.data.begin(), tensor.data.size()));
}

// Sets the tensor's field, but for its data, which goes another way.
void Describe(const OutgoingTensor& tensor, google::protobuf::Message& header);

grpc::ByteBuffer Encode(const google::protobuf::Message& header,
                        std::span<const OutgoingTensor> tensors);

// The tensor data of a received message, by field number. It keeps the slices alive.
class Payloads {
 public:
  // Where data lay, in a message that is not made of v1::Tensors.
  struct Place {
    int field = 0;                            // Of the outermost message.
    int index = 0;                            // Which element, if that field is repeated.
    int leaf = v1::Tensor::kDataFieldNumber;  // The field that held the data, at any depth.

    bool operator==(const Place&) const = default;
  };

  // It may choose bytes and repeated numbers. The latter's data is their packed encoding.
  using IsData = bool (*)(const google::protobuf::FieldDescriptor&);
  static bool IsTensorData(const google::protobuf::FieldDescriptor& field);

  // Parses all else into `header`, in which data is left empty. Its type must not be recursive.
  static absl::StatusOr<Payloads> Decode(const grpc::ByteBuffer& buffer,
                                         google::protobuf::Message& header,
                                         IsData is_data = IsTensorData);

  // For data that came another way. It must outlive the payloads.
  void Add(int field, std::span<const std::byte> data) { outside_.emplace_back(field, data); }

  // The data there, which is empty if there was none. Valid for as long as the payloads are.
  ScatteredBytes At(Place place) const;

 private:
  struct Range {
    int begin = 0;
    int size = 0;
  };
  class Splitter;

  void Append(Range range, ScatteredBytes& bytes) const;

  std::vector<grpc::Slice> slices_;
  std::vector<std::pair<Place, Range>> parts_;  // A place's data is all of its parts, in order.
  absl::InlinedVector<std::pair<int, std::span<const std::byte>>, 3> outside_;
};

// A message from a server.
struct Reply {
  v1::ForwardResponse header;
  Payloads payloads;
};

using OnReply = std::function<void(absl::StatusOr<Reply>)>;

// That of a request on a stream, with its pushback.
absl::Status StatusOf(const v1::ForwardResponse& header);

}  // namespace expertd
