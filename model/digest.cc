#include "model/digest.h"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // The same hashes, with the widest SIMD that the processor has.
#endif

#include <algorithm>
#include <array>

#include "base/digest_text.h"
#include "base/parallel.h"
#include "base/status.h"
#include "model/fingerprint.h"

namespace expertd {
namespace {

// Chunks are hashed apart, on all cores, and then their hashes together.
constexpr int kChunkBytes = 256 << 10;

template <typename Element>
std::uint64_t Hash(std::span<Element> elements, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(elements.data(), elements.size_bytes(), seed);
}

std::uint64_t HashInChunks(std::span<const std::byte> bytes) {
  std::vector<std::uint64_t> chunks(CeilDiv(bytes.size(), kChunkBytes));
  ForEachRun(std::ssize(chunks), kChunkBytes, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t chunk = first; chunk < first + count; ++chunk) {
      const std::span rest = bytes.subspan(chunk * kChunkBytes);
      chunks[chunk] = Hash(rest.first(std::min<std::size_t>(rest.size(), kChunkBytes)));
    }
  });
  return Hash(std::span(chunks));
}

}  // namespace

void HashingSource::Record(MatrixId id, Part part, std::span<const std::byte> bytes) const {
  const std::uint64_t hash = HashInChunks(bytes);
  const MutexLock lock(mutex_);
  hashes_[id].*part = hash;
}

absl::Status HashingSource::ReadCodes(MatrixId id, std::span<std::byte> out) const {
  EXPERTD_RETURN_IF_ERROR(source_.ReadCodes(id, out));
  Record(id, &Hashes::codes, out);
  return absl::OkStatus();
}

// In a block other than the stored one, scales and zero points are repeated to suit a backend.
absl::Status HashingSource::ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const {
  EXPERTD_RETURN_IF_ERROR(source_.ReadScales(id, block, out));
  if (block == EncodingOf(id).block) Record(id, &Hashes::scales, std::as_bytes(out));
  return absl::OkStatus();
}

absl::Status HashingSource::ReadZeroPoints(MatrixId id, MatrixShape block,
                                           std::span<std::int8_t> out) const {
  EXPERTD_RETURN_IF_ERROR(source_.ReadZeroPoints(id, block, out));
  const Encoding stored = EncodingOf(id);
  if (stored.has_zero_points && block == stored.block)
    Record(id, &Hashes::zero_points, std::as_bytes(out));
  return absl::OkStatus();
}

absl::StatusOr<float> HashingSource::ReadTensorScale(MatrixId id) const {
  EXPERTD_ASSIGN_OR_RETURN(const float scale, source_.ReadTensorScale(id));
  if (EncodingOf(id).has_tensor_scale)
    Record(id, &Hashes::tensor_scale, std::as_bytes(std::span(&scale, 1)));
  return scale;
}

HashingSource::Hashes HashingSource::HashesOf(MatrixId id) const {
  const MutexLock lock(mutex_);
  return hashes_[id];
}

absl::Status HashingSource::Complete(MatrixId id, std::vector<std::byte>& buffer) const {
  const Hashes known = HashesOf(id);
  const Encoding stored = EncodingOf(id);
  const MatrixShape shape = ShapeOf(spec(), id.role);
  if (!known.codes) {
    buffer.resize(stored.BytesOf(shape));
    EXPERTD_RETURN_IF_ERROR(ReadCodes(id, buffer));
  }
  if (stored.has_zero_points && !known.zero_points) {
    std::vector<std::int8_t> zero_points(GridOf(shape, stored.block).elements());
    EXPERTD_RETURN_IF_ERROR(ReadZeroPoints(id, stored.block, zero_points));
  }
  if (stored.has_tensor_scale && !known.tensor_scale) {
    EXPERTD_RETURN_IF_ERROR(ReadTensorScale(id).status());
  }
  if (known.scales || !stored.quantized()) return absl::OkStatus();
  std::vector<float> scales(GridOf(shape, stored.block).elements());
  return ReadScales(id, stored.block, scales);
}

absl::StatusOr<Digests> HashingSource::DigestsOf(
    std::span<const int> layers, ExpertRange experts,
    const std::function<absl::Status()>& may_go_on) const {
  Digests digests;
  std::vector<std::byte> buffer;
  for (const int layer : layers) {
    std::vector<std::uint64_t>& parts = digests[layer];
    parts.resize(1 + experts.count);
    for (const MatrixId id : MatricesOf(OwnSpec(layer), layer)) {
      const int index = experts.IndexOf(id.expert);
      if (IsPerExpert(id.role) && index == kNoExpert) continue;
      if (may_go_on) EXPERTD_RETURN_IF_ERROR(may_go_on());
      EXPERTD_RETURN_IF_ERROR(Complete(id, buffer));
      const Hashes hashes = HashesOf(id);
      std::vector all = {hashes.codes.value_or(0), hashes.scales.value_or(0)};
      if (hashes.zero_points) all.push_back(*hashes.zero_points);
      if (hashes.tensor_scale) all.push_back(*hashes.tensor_scale);
      std::uint64_t& part = parts[IsPerExpert(id.role) ? 1 + index : 0];
      part = Hash(std::span(all), part);
    }
  }
  return digests;
}

absl::StatusOr<Identity> Identify(const WeightSource& source,
                                  const std::function<absl::Status()>& may_go_on) {
  EXPERTD_ASSIGN_OR_RETURN(const Digests digests,
                           HashingSource(source).DigestsOf(
                               source.layers(), {.count = source.spec().num_experts}, may_go_on));
  Identity identity;
  EXPERTD_ASSIGN_OR_RETURN(identity.fingerprint, Fingerprint(source));
  for (const auto& [layer, parts] : digests) identity.digests[layer] = DigestText(parts);
  return identity;
}

std::string CombinedDigest(const std::string& fingerprint, ExpertRange experts,
                           const Digests& digests) {
  std::uint64_t hash = Hash(std::span(fingerprint), experts.first);
  for (const auto& [layer, parts] : digests) hash = Hash(std::span(parts), hash + layer);
  return HashText(hash);
}

}  // namespace expertd
