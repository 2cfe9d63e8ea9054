// How weights and activations lie in device memory.
//
// A product walks its inputs in steps of 128 bytes of activations. Its matrix, with gate and up
// interleaved if it has both, is cut into blocks of 64 rows by one step. Two blocks form a pair,
// pairs are stored [pair][step], and each is the very bytes that the product wants in shared
// memory, so that one bulk copy fetches it. All of a matrix's pairs have one size. Weights are
// padded with zeros, and so are the rows of activations as far as any product reads them.
#pragma once

#include <cstdint>

#include "model/formats.h"
#include "model/layer_spec.h"

namespace expertd::gpu {

inline constexpr int kStepBytes = 128;
inline constexpr int kBlockRows = 64;
inline constexpr int kPairRows = 2 * kBlockRows;

// The elements between two rows of activations.
constexpr int StrideOf(int width) { return RoundUp(width, kPairRows); }

constexpr int StepTerms(Format format) {
  return format == Format::kFp8Block || format == Format::kFp8Channel ? kStepBytes : kStepBytes / 2;
}

inline constexpr int kMxfp4Group = InfoOf(Format::kMxfp4).weights.block.inputs;

// An MXFP4 block has 16 bytes of codes for each thread of a warpgroup, and then a word of scales
// for each four threads: see mxfp4_codes.cuh. The other formats' blocks are swizzled rows.
inline constexpr int kMxfp4CodeBytes = kBlockRows * StepTerms(Format::kMxfp4) / 2;
inline constexpr int kMxfp4ScaleBytes = kBlockRows * StepTerms(Format::kMxfp4) / kMxfp4Group;

constexpr int BlockBytes(Format format) {
  return format == Format::kMxfp4 ? kMxfp4CodeBytes + kMxfp4ScaleBytes : kBlockRows * kStepBytes;
}

constexpr int PairBytes(Format format) { return 2 * BlockBytes(format); }

// A BF16 matrix is then squeezed (squeezed_codes.cuh), and all its pairs get the room of the one
// with the most escapes. It stays plain if that would save less than a bit a weight, as padded
// inputs make sure.
inline constexpr int kLeastSqueezedBytes = PairBytes(Format::kBf16) * 12 / 16 + 64;
inline constexpr int kMostSqueezedBytes = PairBytes(Format::kBf16) * 15 / 16;
inline constexpr int kPairAlignment = 64;  // What memory reads at once.

// The byte offset of a row's 16-byte chunk, in a block or a tile of activations. The swizzle
// spreads each column of chunks over all the banks of shared memory.
constexpr int SwizzledOffset(int row, int chunk) {
  return row * kStepBytes + (chunk ^ (row % 8)) * 16;
}

// For a token, a thread holds the sums of two rows of a block, 8 apart: its two halves. They are an
// output's gate and up, or two neighbouring outputs; the pair's other block has the next outputs.
constexpr int PackedRow(bool gated, int factor, int output) {
  const int half = gated ? factor : output % 2;
  const int place = gated ? output : output / 2;
  const int pair = place / 64;
  const int warp = place / 16 % 4;
  const int lane_group = place / 2 % 8;
  const int block = place % 2;
  return (2 * pair + block) * kBlockRows + 16 * warp + 8 * half + lane_group;
}

// The FP8 scales of one pair and step, by half. A bulk copy moves no fewer than 16 bytes.
struct alignas(16) StepScales {
  float of_half[2];
};

// Applied to a row's finished sum.
struct alignas(8) Affine {
  float scale;
  float bias;
};

// One packed matrix: Affine [rows] and StepScales [pairs, steps] if it has them, then its pairs.
struct PackedShape {
  PackedShape() = default;
  PackedShape(const GemmSpec& product, Format held_as, bool squeezes_plain)
      : format(held_as),
        squeezable(squeezes_plain && format == Format::kBf16 &&
                   product.shape.inputs % StepTerms(format) == 0),
        gated(product.gated()),
        has_affine(product.biased() || format == Format::kFp8Channel || format == Format::kMxfp4),
        pairs(CeilDiv(product.shape.outputs * (gated ? 2 : 1), kPairRows)),
        steps(CeilDiv(product.shape.inputs, StepTerms(format))),
        scales_offset(has_affine ? pairs * kPairRows * int{sizeof(Affine)} : 0),
        pairs_offset(
            RoundUp(scales_offset +
                        (HasFp8Activations(format) ? pairs * steps * int{sizeof(StepScales)} : 0),
                    256)) {}

  std::int64_t BytesWith(int pair_bytes) const {
    return RoundUp(pairs_offset + std::int64_t{pairs} * steps * pair_bytes, 256);
  }
  std::int64_t most_bytes() const { return BytesWith(PairBytes(format)); }
  std::int64_t least_bytes() const {
    return squeezable ? BytesWith(kLeastSqueezedBytes) : most_bytes();
  }

  Format format = Format::kBf16;
  bool squeezable = false;
  bool gated = false;
  bool has_affine = false;
  int pairs = 0;
  int steps = 0;
  int scales_offset = 0;
  int pairs_offset = 0;
};

// Where a packed matrix lies. Its pairs are smaller than its format's if it is squeezed.
struct alignas(16) HeldMatrix {
  std::byte* data = nullptr;
  int pair_bytes = 0;
};

// The router is `terms` matrices [rows, stride] in the compute type: one that is wider than that
// type is held as a sum of three, smallest first. Eight rows take turns every 32 bytes, which is
// what one instruction reads.
struct RouterShape {
  static constexpr int kRowMultiple = 64;

  explicit RouterShape(const LayerSpec& spec)
      : terms(spec.held_router_type() == spec.compute_type ? 1 : 3),
        rows(RoundUp(spec.num_experts, kRowMultiple)),
        stride(StrideOf(spec.hidden_size)) {}

  std::int64_t bytes() const { return std::int64_t{2} * terms * rows * stride; }

  constexpr int OffsetOf(int term, int row, int byte) const {
    return (term * rows + row / 8 * 8) * 2 * stride + byte / 32 * 256 + row % 8 * 32 + byte % 32;
  }

  int terms;
  int rows;
  int stride;
};

}  // namespace expertd::gpu
