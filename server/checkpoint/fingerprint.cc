#include "server/checkpoint/fingerprint.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/status.h"

namespace expertd {

absl::StatusOr<std::string> Fingerprint(const WeightSource& source) {
  constexpr std::int64_t kSampleElements = 64;
  const LayerSpec& spec = source.spec();
  const std::array<int, 6> fields = {spec.hidden_size,
                                     spec.expert_width,
                                     spec.num_experts,
                                     spec.top_k,
                                     static_cast<int>(spec.renormalize),
                                     static_cast<int>(spec.compute_type)};
  XXH64_hash_t hash = XXH64(fields.data(), sizeof fields, 0);
  std::vector<std::byte> sample;
  for (const int layer : source.layers()) {
    hash = XXH64(&layer, sizeof layer, hash);
    for (const MatrixId id : MatricesOf(spec, layer)) {
      const std::int64_t elements = ShapeOf(spec, id.role).elements();
      const std::int64_t count = std::min(elements, kSampleElements);
      sample.resize(count * SizeOf(DType::kF32));
      EXPERTD_RETURN_IF_ERROR(source.Read(id, DType::kF32, sample, (elements - count) / 2));
      hash = XXH64(sample.data(), sample.size(), hash);
    }
  }
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

}  // namespace expertd
