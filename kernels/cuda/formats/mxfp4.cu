// MXFP4 weights, with BF16 activations. Hopper has no 4-bit MMA, so the codes are placed at load
// where a few shifts and masks make BF16 operands of them.
//
// A subtile has, for each thread of a warpgroup, a word of codes for each MMA of the k-tile. Then
// it has a word of scales for each quad. A word of codes becomes the MMA's four operand registers.
// A code in bits 15, 8, 7 and 6 of a BF16 is its value times 2^-126, subnormals included. One
// multiplication by the scale then gives the weight exactly, but over kDivisor: the scale times
// 2^126 alone would overflow. The epilogue multiplies kDivisor back in.
#include <array>
#include <cstdint>

#include "kernels/cuda/arch/sm90/budgets.h"
#include "kernels/cuda/formats/define_format.cuh"
#include "kernels/cuda/gemm/mainloop_decoded.cuh"

namespace expertd::gpu {
namespace {

constexpr int kGroup = InfoOf(Format::kMxfp4).weights.block.inputs;
constexpr float kDivisor = kMaxByteScale;
constexpr int kMmaInputs = kMmaKBytes / sizeof(__nv_bfloat16);
constexpr int kMmasPerGroup = kGroup / kMmaInputs;

struct Subtile {
  Packet<std::uint32_t, kMmasPerKTile> codes[kWarpgroupSize];
  // Byte 2 * half + group is that scale's exponent, as a BF16 has it.
  std::uint32_t scales[kWarpgroupSize / kQuadLanes];
};

// From a word to the four registers' codes. No four shifts of a word bring all its bits to their
// places. These sums of shifts do, in eight instructions: the map is linear over bits and
// invertible, and packing applies its inverse.
constexpr std::array<std::uint32_t, 4> Spread(std::uint32_t word) {
  constexpr std::uint32_t kCodeBits = 0x81C081C0U;
  return {word & kCodeBits, (word ^ (word >> 4 | word << 28)) & kCodeBits,
          (word << 2 ^ word << 6) & kCodeBits, (word << 2 ^ (word >> 8 | word << 24)) & kCodeBits};
}

// The inverse: entry 8 * r + b is the word that sets only bit b of register r's two codes.
constexpr std::array<std::uint32_t, 32> InverseOfSpread() {
  const auto sets = [](std::uint32_t word, int bit) {
    const int code = bit / 4 % 2;
    const bool sign = bit % 4 == 3;
    const int place = 16 * code + (sign ? 15 : 6 + bit % 4);
    return (Spread(word)[bit / 8] >> place) % 2 == 1;
  };
  std::array<std::uint32_t, 32> words = {};
  for (int i = 0; i < 32; ++i) words[i] = 1U << i;
  for (int bit = 0; bit < 32; ++bit) {  // Gaussian elimination.
    for (int i = bit + 1; !sets(words[bit], bit); ++i) words[bit] ^= words[i];
    for (int i = 0; i < 32; ++i) {
      if (i != bit && sets(words[i], bit)) words[i] ^= words[bit];
    }
  }
  return words;
}

static_assert(Spread(InverseOfSpread()[27]) == std::array{0U, 0U, 0U, 0x8000U},
              "bit 3 of register 3 is the sign of its first code, and nothing else");

struct Mxfp4Packer {
  static constexpr Format kFormat = Format::kMxfp4;

  // A packet is one register of each lane of a quad. Other packets fill the rest of the same words.
  __device__ static void Pack(const PackSite& site) {
    auto& subtile = *reinterpret_cast<Subtile*>(site.subtile);
    const std::uint32_t eight_codes = *reinterpret_cast<const std::uint32_t*>(site.codes);
    constexpr int kQuadsPerWarp = kWarpSize / kQuadLanes;
    const int quad = site.row / kWarpRows * kQuadsPerWarp + site.row % kQuadsPerWarp;
    const int packet_of_mma = site.input / kPacketSize % (kMmaInputs / kPacketSize);
    const int r = site.half() + packet_of_mma * 2;  // The operand's register.
    for (int q = 0; q < kQuadLanes; ++q) {
      atomicXor(&subtile.codes[kQuadLanes * quad + q].at[site.input / kMmaInputs],
                Place(eight_codes >> 8 * q, r));
    }
    if (site.input % kGroup != 0) return;
    constexpr int kFractionBits = 23;
    auto* scales = reinterpret_cast<std::uint8_t*>(&subtile.scales[quad]);
    scales[2 * site.half() + site.input / kGroup] =
        __float_as_uint(site.scale() * (0x1p126F / kDivisor)) >> kFractionBits;
  }

  __device__ static float RowScale(const PackSite& /*site*/) { return kDivisor; }

 private:
  // What two codes for register `r` contribute to a word, by exclusive or.
  __device__ static std::uint32_t Place(std::uint8_t two_codes, int r) {
    constexpr std::array kInverse = InverseOfSpread();
    const std::uint32_t bits = std::uint32_t{two_codes} << 8 * r;
    std::uint32_t word = 0;
#pragma unroll
    for (int b = 0; b < 32; ++b) word ^= (bits >> b) % 2 * kInverse[b];
    return word;
  }
};

class Mxfp4Decoder {
 public:
  static constexpr int kSubtileBytes = sizeof(Subtile);

  __device__ void Load(const std::byte (*subtiles)[kSubtileBytes], int index) {
    const auto& subtile = *reinterpret_cast<const Subtile*>(subtiles[index]);
    const int thread = threadIdx.x % kWarpgroupSize;
    codes_ = subtile.codes[thread];
    scales_ = subtile.scales[thread / kQuadLanes];
  }

  __device__ uint4 Decode(int k) const {
    const auto times = [](std::uint32_t bits, __nv_bfloat162 scale) {
      const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), scale);
      return reinterpret_cast<const std::uint32_t&>(product);
    };
    const __nv_bfloat162 scales = ScalesOf(k / kMmasPerGroup);
    const auto codes = Spread(codes_.at[k]);
    const __nv_bfloat162 first_half = __low2bfloat162(scales);
    const __nv_bfloat162 second_half = __high2bfloat162(scales);
    return {times(codes[0], first_half), times(codes[1], second_half), times(codes[2], first_half),
            times(codes[3], second_half)};
  }

 private:
  // Both halves' scales, for the first or the second group of the k-tile.
  __device__ __nv_bfloat162 ScalesOf(int group) const {
    constexpr std::uint32_t kExponents = 0x7F807F80U;
    const std::uint32_t bits = (group == 0 ? scales_ << 7 : scales_ >> 1) & kExponents;
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  }

  Packet<std::uint32_t, kMmasPerKTile> codes_;
  std::uint32_t scales_;
};

struct Mxfp4Weights : DecodedMainLoop<Mxfp4Decoder> {
  static constexpr TileShapes kTiles = kTilesFor4BitWeights;
};

}  // namespace

GpuFormat Mxfp4Format() { return DefineFormat<Mxfp4Packer, Mxfp4Weights>(); }

}  // namespace expertd::gpu
