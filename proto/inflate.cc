#include "proto/inflate.h"

#define ZLIB_CONST
#include <grpc/byte_buffer.h>
#include <zlib.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"

namespace expertd {
namespace {

// Real tensors shrink to a half at best. These keep a few bytes from taking a thread that other
// callers need, and still let small tensors of zeros through.
constexpr std::int64_t kMostGrowth = 16;
constexpr std::int64_t kAlwaysAllowedBytes = 16 << 20;

constexpr std::size_t kSliceBytes = 256 << 10;

// Only gRPC's C struct tells. The C++ class is a pointer to one, as gRPC itself asserts.
bool IsCompressed(const grpc::ByteBuffer& message) {
  static_assert(std::is_standard_layout_v<grpc::ByteBuffer> && sizeof message == sizeof(void*));
  const grpc_byte_buffer* buffer = *reinterpret_cast<grpc_byte_buffer* const*>(&message);
  return buffer->data.raw.compression != GRPC_COMPRESS_NONE;
}

absl::StatusOr<std::vector<grpc::Slice>> Inflate(const std::vector<grpc::Slice>& input,
                                                 std::int64_t most_bytes) {
  constexpr int kEitherHeader = 32;
  z_stream stream = {};
  if (inflateInit2(&stream, MAX_WBITS + kEitherHeader) != Z_OK) {
    return absl::ResourceExhaustedError("out of memory");
  }
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::vector<grpc::Slice> output;
  auto next = input.begin();
  for (int result = Z_OK; result != Z_STREAM_END;) {
    for (; stream.avail_in == 0 && next != input.end(); ++next) {
      stream.next_in = next->begin();
      stream.avail_in = next->size();
    }
    if (stream.avail_out == 0) {
      stream.next_out = const_cast<Bytef*>(output.emplace_back(kSliceBytes).begin());
      stream.avail_out = kSliceBytes;
    }
    result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) return Invalid("the message does not inflate");
    if (std::cmp_greater(stream.total_out, most_bytes)) {
      return absl::ResourceExhaustedError(absl::StrCat("the message inflates to over ", most_bytes,
                                                       " bytes, the limit for one of its size"));
    }
  }
  if (stream.avail_in > 0 || next != input.end()) {
    return Invalid("the message has bytes after its compressed data");
  }
  output.back() = output.back().sub(0, kSliceBytes - stream.avail_out);
  return output;
}

}  // namespace

absl::StatusOr<std::vector<grpc::Slice>> InflatedSlices(const grpc::ByteBuffer& message,
                                                        std::int64_t most_bytes) {
  std::vector<grpc::Slice> slices;
  if (!message.Dump(&slices).ok()) return Invalid("the call carried no readable message");
  if (!IsCompressed(message) || message.Length() == 0) return slices;
  const std::int64_t in_proportion = kMostGrowth * static_cast<std::int64_t>(message.Length());
  return Inflate(slices, std::min(most_bytes, std::max(in_proportion, kAlwaysAllowedBytes)));
}

}  // namespace expertd
