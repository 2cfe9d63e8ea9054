// Plain protobuf on the wire, without protobuf's copies of tensor data.
//
// A message is handled as a small header, which is the message less its tensors' `data`, and those
// bytes, which stay in gRPC's slices.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/tensor.h"
#include "expertd/v1/expertd.pb.h"

namespace expertd {

inline constexpr int kMaxMessageBytes = 256 << 20;

inline v1::DType ToWire(DType dtype) { return static_cast<v1::DType>(dtype); }

// Nothing for DTYPE_UNSPECIFIED, or a value that this build does not know.
std::optional<DType> FromWire(v1::DType dtype);

struct OutgoingTensor {
  int field = 0;  // The number of a Tensor field that the header leaves unset.
  DType dtype = DType::kBF16;
  Shape shape;
  grpc::Slice data;
};

grpc::ByteBuffer Encode(const google::protobuf::Message& header,
                        std::span<const OutgoingTensor> tensors);

// The tensor data of a received message, by field number. It keeps the slices alive.
class Payloads {
 public:
  // Parses all else into `header`.
  static absl::StatusOr<Payloads> Decode(const grpc::ByteBuffer& buffer,
                                         google::protobuf::Message& header);

  std::int64_t SizeOf(int field) const { return RangeOf(field).size; }

  // `out` must have room for SizeOf(field) bytes.
  void CopyTo(int field, void* out) const { Copy(RangeOf(field), out); }

 private:
  struct Range {
    int begin = 0;
    int size = 0;
  };
  class Splitter;

  Range RangeOf(int field) const;
  void Copy(Range range, void* out) const;

  std::vector<grpc::Slice> slices_;
  std::map<int, Range> ranges_;
};

// A message from a server.
struct Reply {
  v1::ForwardResponse header;
  Payloads payloads;
};

}  // namespace expertd
