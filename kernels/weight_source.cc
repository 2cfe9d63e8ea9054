#include "kernels/weight_source.h"

#include <algorithm>

#include "base/host_limits.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {

MatrixShape ShapeOf(const LayerSpec& spec, Role role) {
  if (role == Role::kRouter) return {.outputs = spec.num_experts, .inputs = spec.hidden_size};
  if (role == Role::kDown) return {.outputs = spec.hidden_size, .inputs = spec.expert_width};
  return {.outputs = spec.expert_width, .inputs = spec.hidden_size};
}

std::vector<MatrixId> MatricesOf(const LayerSpec& spec, int layer) {
  std::vector<MatrixId> ids = {{.layer = layer, .role = Role::kRouter}};
  for (int expert = 0; expert < spec.num_experts; ++expert) {
    for (const Role role : {Role::kGate, Role::kUp, Role::kDown}) {
      ids.push_back({.layer = layer, .role = role, .expert = expert});
    }
  }
  return ids;
}

absl::Status WeightSource::Read(MatrixId id, DType dtype, std::span<std::byte> out,
                                std::int64_t first) const {
  constexpr std::int64_t kChunkElements = 1 << 17;  // Stays in the cache until it is converted.
  static const int threads = AvailableCores();
  const DType stored = StoredType(id);
  const std::int64_t count = std::ssize(out) / SizeOf(dtype);
  absl::Status status;
#pragma omp parallel for num_threads(threads) if (count > kChunkElements)
  for (std::int64_t done = 0; done < count; done += kChunkElements) {
    const std::int64_t elements = std::min(kChunkElements, count - done);
    const std::span target = out.subspan(done * SizeOf(dtype), elements * SizeOf(dtype));
    std::vector<std::byte> chunk(stored == dtype ? 0 : elements * SizeOf(stored));
    const absl::Status read = ReadStored(id, first + done, stored == dtype ? target : chunk);
    if (!read.ok()) {
#pragma omp critical
      status.Update(read);
    } else if (stored != dtype) {
      Convert(stored, chunk.data(), dtype, target.data(), elements);
    }
  }
  return status;
}

}  // namespace expertd
