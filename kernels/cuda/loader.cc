#include "kernels/cuda/loader.h"

#include <algorithm>
#include <utility>

namespace expertd::gpu {

absl::StatusOr<std::unique_ptr<Loader>> Loader::Create(const LayerSpec& spec, cudaStream_t stream) {
  std::int64_t bytes = ShapeOf(spec, Role::kRouter).elements() * SizeOf(DType::kF32);
  for (const Product product : kProducts) {
    // Quantised codes and their scales take no more than 16-bit ones and a float for each output.
    const MatrixShape shape = SpecOf(spec, product).shape;
    Arena arena;
    arena.Take<std::uint16_t>(shape.elements());
    for (int i = 0; i < 2; ++i) arena.Take<float>(shape.outputs);
    bytes = std::max(bytes, arena.bytes());
  }
  std::unique_ptr<Loader> loader(new Loader(spec, stream));
  for (Staging& staging : loader->staging_) {
    EXPERTD_ASSIGN_OR_RETURN(staging.memory, AllocatePinned(bytes));
    EXPERTD_ASSIGN_OR_RETURN(staging.packed, CreateEvent());
  }
  return loader;
}

template <typename Pack>
absl::Status Loader::WithStaging(const Pack& pack) {
  std::swap(staging_[0], staging_[1]);
  const Staging& staging = staging_[0];
  EXPERTD_RETURN_IF_ERROR(Check(cudaEventSynchronize(staging.packed.get()), "to pack weights"));
  Arena arena(staging.memory.get());
  Chain chain = {.stream = stream_};
  EXPERTD_RETURN_IF_ERROR(pack(arena, chain));
  EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to pack weights"));
  return Check(cudaEventRecord(staging.packed.get(), stream_), "to pack weights");
}

absl::Status Loader::LoadParameters(const Parameters& parameters, const DeviceLayer& layer) {
  for (const auto& [role, values] : parameters) {
    if (role == Role::kRouter) continue;
    // It returns once pageable memory has been read.
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaMemcpyAsync(layer[role], values.data(), values.size() * sizeof(float),
                              cudaMemcpyHostToDevice, stream_),
              "to copy weights"));
  }
  return WithStaging([&](Arena& arena, Chain& chain) {
    const std::vector<float>& values = parameters.at(Role::kRouter);
    auto* router = arena.Take<float>(std::ssize(values));
    std::ranges::copy(values, router);
    LaunchPackRouter(spec_, router, layer.router, chain);
    return absl::OkStatus();
  });
}

absl::Status Loader::LoadMatrix(const WeightSource& source, const MatrixSlot& slot,
                                const DeviceLayer& layer) {
  const PackedShape& packed = layer.shapes[slot.product];
  const MatrixShape shape = ShapeOf(spec_, slot.weights.role);
  const Encoding encoding = EncodingFor(packed.format, spec_.compute_type, shape);
  return WithStaging([&](Arena& arena, Chain& chain) {
    const auto take = [&]<typename Element>(Element, std::int64_t count) {
      return std::span(arena.Take<Element>(count), count);
    };
    const auto codes = take(std::byte{}, encoding.BytesOf(shape));
    const auto scales =
        take(0.0F, encoding.quantized() ? GridOf(shape, encoding.block).elements() : 0);
    const auto bias = take(0.0F, slot.bias ? shape.outputs : 0);
    EXPERTD_RETURN_IF_ERROR(source.Read(slot.weights, encoding.dtype, codes));
    if (!scales.empty())
      EXPERTD_RETURN_IF_ERROR(source.ReadScales(slot.weights, encoding.block, scales));
    if (slot.bias) {
      EXPERTD_RETURN_IF_ERROR(source.Read(*slot.bias, DType::kF32, std::as_writable_bytes(bias)));
    }
    LaunchPack({shape, encoding, slot.factor, codes.data(), scales.data(), bias.data()}, packed,
               layer.matrices[slot.product] + slot.index * packed.bytes, chain);
    return absl::OkStatus();
  });
}

}  // namespace expertd::gpu
