#include "kernels/cuda/weights/loader.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/formats/bf16_squeeze.h"
#include "kernels/cuda/routing/routing.h"
#include "kernels/row_scale.h"

namespace expertd::gpu {
namespace {

constexpr int kBytesBeforeMatrix = 256;

}  // namespace

Loader::Loader(const LayerSpec& spec, std::byte* packing_buffer, cudaStream_t stream)
    : spec_(spec),
      stream_(stream),
      largest_tile_(reinterpret_cast<int*>(packing_buffer)),
      matrix_(packing_buffer + kBytesBeforeMatrix) {}

std::int64_t Loader::PackingBytes(const PackedShape& shape) {
  return kBytesBeforeMatrix + shape.most_bytes();
}

absl::StatusOr<std::unique_ptr<Loader>> Loader::Create(const LayerSpec& spec,
                                                       std::byte* packing_buffer,
                                                       cudaStream_t stream) {
  std::int64_t bytes = ShapeOf(spec, Role::kRouter).elements() * SizeOf(DType::kF32);
  for (const Gemm gemm : kGemms) {
    // Quantised codes and their scales take no more than 16-bit ones and a float for each output.
    const MatrixShape shape = SpecOf(spec, gemm).shape;
    Arena arena;
    arena.Take<std::uint16_t>(shape.elements());
    for (int i = 0; i < 2; ++i) arena.Take<float>(shape.outputs);
    bytes = std::max(bytes, arena.bytes());
  }
  std::unique_ptr<Loader> loader(new Loader(spec, packing_buffer, stream));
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
  LaunchChain chain = {.stream = stream_};
  EXPERTD_RETURN_IF_ERROR(pack(arena, chain));
  EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to pack weights"));
  return Check(cudaEventRecord(staging.packed.get(), stream_), "to pack weights");
}

absl::Status Loader::LoadParameters(const Parameters& parameters, LayerWeights& layer) {
  for (const auto& [role, values] : parameters) {
    if (role == Role::kRouter) continue;
    EXPERTD_RETURN_IF_ERROR(Copy(layer[role], values.data(), values.size() * sizeof(float)));
  }
  return WithStaging([&](Arena& arena, LaunchChain& chain) {
    const std::vector<float>& values = parameters.at(Role::kRouter);
    auto* router = arena.Take<float>(std::ssize(values));
    if (spec_.compute_type == DType::kF16) layer.router_scale = RowScale::Of(values).value;
    std::ranges::transform(values, router, [&](float w) { return w / layer.router_scale; });
    LaunchPackRouter(spec_, router, layer.router, chain);
    return absl::OkStatus();
  });
}

absl::Status Loader::PackFactor(const WeightSource& source, const MatrixToLoad& matrix,
                                const GemmWeights& gemm) {
  if (matrix.factor == 0) {
    EXPERTD_RETURN_IF_ERROR(Check(
        cudaMemsetAsync(largest_tile_, 0, PackingBytes(gemm.shape), stream_), "to clear memory"));
  }
  const MatrixShape shape = ShapeOf(spec_, matrix.weights.role);
  const Encoding encoding = EncodingFor(gemm.format.format, shape);
  return WithStaging([&](Arena& arena, LaunchChain& chain) {
    const auto take = [&]<typename Element>(Element, std::int64_t count) {
      return std::span(arena.Take<Element>(count), count);
    };
    const auto codes = take(std::byte{}, encoding.BytesOf(shape));
    const auto scales =
        take(0.0F, encoding.quantized() ? GridOf(shape, encoding.block).elements() : 0);
    const auto bias = take(0.0F, matrix.bias ? shape.outputs : 0);
    EXPERTD_RETURN_IF_ERROR(source.ReadAs(matrix.weights, encoding.codes, codes));
    if (!scales.empty()) {
      EXPERTD_RETURN_IF_ERROR(source.ReadScales(matrix.weights, encoding.block, scales));
    }
    if (matrix.bias) {
      EXPERTD_RETURN_IF_ERROR(source.Read(*matrix.bias, DType::kF32, std::as_writable_bytes(bias)));
    }
    gemm.format.launch_pack(
        {shape, encoding, matrix.factor, codes.data(), scales.data(), bias.data()}, gemm.shape,
        matrix_, chain);
    return absl::OkStatus();
  });
}

absl::StatusOr<int> Loader::ChooseTileBytes(const PackedShape& packed) {
  if (!packed.squeezable()) return packed.tile_bytes;
  LaunchChain chain = {.stream = stream_};
  LaunchMeasureSqueezed(matrix_ + packed.tiles_offset, packed.weight_tiles(), largest_tile_, chain);
  EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to measure weights"));
  int bytes = 0;
  EXPERTD_RETURN_IF_ERROR(Copy(&bytes, largest_tile_, sizeof bytes));
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "to measure weights"));
  return bytes > kMostSqueezedBytes ? packed.tile_bytes : RoundUp(bytes, kSqueezedAlignment);
}

absl::Status Loader::Store(const PackedShape& packed, const HeldMatrix& held,
                           HeldMatrix* table_entry) {
  const bool squeezed = held.tile_bytes < packed.tile_bytes;
  if (squeezed) {
    LaunchChain chain = {.stream = stream_};
    LaunchSqueeze(matrix_ + packed.tiles_offset, packed.weight_tiles(), held.tile_bytes,
                  held.data + packed.tiles_offset, chain);
    EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to squeeze weights"));
  }
  EXPERTD_RETURN_IF_ERROR(
      Copy(held.data, matrix_, squeezed ? packed.tiles_offset : packed.most_bytes()));
  return Copy(table_entry, &held, sizeof held);
}

// It returns once pageable memory has been read.
absl::Status Loader::Copy(void* target, const void* source, std::size_t bytes) {
  return Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_),
               "to copy weights");
}

}  // namespace expertd::gpu
