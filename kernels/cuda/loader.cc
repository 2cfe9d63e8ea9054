#include "kernels/cuda/loader.h"

#include <algorithm>
#include <utility>

#include "kernels/row_scale.h"

namespace expertd::gpu {
namespace {

constexpr int kBytesBeforeMatrix = 256;

}  // namespace

Loader::Loader(const LayerSpec& spec, std::byte* workbench, cudaStream_t stream)
    : spec_(spec),
      stream_(stream),
      largest_pair_(reinterpret_cast<int*>(workbench)),
      matrix_(workbench + kBytesBeforeMatrix) {}

std::int64_t Loader::WorkbenchBytes(const PackedShape& shape) {
  return kBytesBeforeMatrix + shape.most_bytes();
}

absl::StatusOr<std::unique_ptr<Loader>> Loader::Create(const LayerSpec& spec, std::byte* workbench,
                                                       cudaStream_t stream) {
  std::int64_t bytes = ShapeOf(spec, Role::kRouter).elements() * SizeOf(DType::kF32);
  for (const Gemm product : kGemms) {
    // Quantised codes and their scales take no more than 16-bit ones and a float for each output.
    const MatrixShape shape = SpecOf(spec, product).shape;
    Arena arena;
    arena.Take<std::uint16_t>(shape.elements());
    for (int i = 0; i < 2; ++i) arena.Take<float>(shape.outputs);
    bytes = std::max(bytes, arena.bytes());
  }
  std::unique_ptr<Loader> loader(new Loader(spec, workbench, stream));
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

absl::Status Loader::LoadParameters(const Parameters& parameters, DeviceLayer& layer) {
  for (const auto& [role, values] : parameters) {
    if (role == Role::kRouter) continue;
    EXPERTD_RETURN_IF_ERROR(Copy(layer[role], values.data(), values.size() * sizeof(float)));
  }
  return WithStaging([&](Arena& arena, Chain& chain) {
    const std::vector<float>& values = parameters.at(Role::kRouter);
    auto* router = arena.Take<float>(std::ssize(values));
    if (spec_.compute_type == DType::kF16) layer.router_scale = RowScale::Of(values).value;
    std::ranges::transform(values, router, [&](float w) { return w / layer.router_scale; });
    LaunchPackRouter(spec_, router, layer.router, chain);
    return absl::OkStatus();
  });
}

absl::Status Loader::PackFactor(const WeightSource& source, const MatrixToLoad& slot,
                                const PackedShape& packed) {
  if (slot.factor == 0) {
    EXPERTD_RETURN_IF_ERROR(Check(
        cudaMemsetAsync(largest_pair_, 0, WorkbenchBytes(packed), stream_), "to clear memory"));
  }
  const MatrixShape shape = ShapeOf(spec_, slot.weights.role);
  const Encoding encoding = EncodingFor(packed.format, shape);
  return WithStaging([&](Arena& arena, Chain& chain) {
    const auto take = [&]<typename Element>(Element, std::int64_t count) {
      return std::span(arena.Take<Element>(count), count);
    };
    const auto codes = take(std::byte{}, encoding.BytesOf(shape));
    const auto scales =
        take(0.0F, encoding.quantized() ? GridOf(shape, encoding.block).elements() : 0);
    const auto bias = take(0.0F, slot.bias ? shape.outputs : 0);
    EXPERTD_RETURN_IF_ERROR(source.ReadAs(slot.weights, encoding.codes, codes));
    if (!scales.empty())
      EXPERTD_RETURN_IF_ERROR(source.ReadScales(slot.weights, encoding.block, scales));
    if (slot.bias) {
      EXPERTD_RETURN_IF_ERROR(source.Read(*slot.bias, DType::kF32, std::as_writable_bytes(bias)));
    }
    LaunchPack({shape, encoding, slot.factor, codes.data(), scales.data(), bias.data()}, packed,
               matrix_, chain);
    return absl::OkStatus();
  });
}

absl::StatusOr<int> Loader::ChoosePairBytes(const PackedShape& packed) {
  if (!packed.squeezable) return PairBytes(packed.format);
  Chain chain = {.stream = stream_};
  LaunchSurvey(matrix_ + packed.pairs_offset, packed.pairs * packed.steps, largest_pair_, chain);
  EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to survey weights"));
  int bytes = 0;
  EXPERTD_RETURN_IF_ERROR(Copy(&bytes, largest_pair_, sizeof bytes));
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "to survey weights"));
  return bytes > kMostSqueezedBytes ? PairBytes(packed.format) : RoundUp(bytes, kPairAlignment);
}

absl::Status Loader::Store(const PackedShape& packed, const HeldMatrix& held,
                           HeldMatrix* table_entry) {
  const bool squeezed = held.pair_bytes < PairBytes(packed.format);
  if (squeezed) {
    Chain chain = {.stream = stream_};
    LaunchSqueeze(matrix_ + packed.pairs_offset, packed.pairs * packed.steps, held.pair_bytes,
                  held.data + packed.pairs_offset, chain);
    EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to squeeze weights"));
  }
  EXPERTD_RETURN_IF_ERROR(
      Copy(held.data, matrix_, squeezed ? packed.pairs_offset : packed.most_bytes()));
  return Copy(table_entry, &held, sizeof held);
}

// It returns once pageable memory has been read.
absl::Status Loader::Copy(void* target, const void* source, std::size_t bytes) {
  return Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_),
               "to copy weights");
}

}  // namespace expertd::gpu
