// The sequence of kernels that runs one batch.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/cuda/memory.h"

namespace expertd::gpu {

// Lives for one batch. Nothing here waits for the device.
class Pipeline {
 public:
  Pipeline(const Residency& residency, const DeviceLayer& layer, const Scratch& scratch,
           const Batch& batch, const Chain& chain);

  // The hidden states on the device. Another `data` may take the place of the scratch memory.
  Matrix& input() {
    Operand& rows = kind().routed_only ? routed_input() : scratch_.x;
    return f16() ? rows.quantized : rows.plain;
  }

  // Gathers the segments' inputs.
  absl::Status Ingest();

  // From there to the segments' outputs. `routes` stands in for their ids and weights.
  absl::Status Run(const Routes& routes);

  // For benchmarks: repeats one stage on what the scratch memory holds, and disturbs no later
  // batch.
  // Top-k writes `ids` [T, K], and leaves out the counting of slots, which belongs to the sort.
  enum class Stage : std::uint8_t { kRouter, kTopK, kFinalize };
  absl::Status RunAlone(Stage stage, std::int32_t* ids = nullptr);

 private:
  const LayerSpec& spec() const { return pass_.spec; }
  const BatchKind& kind() const { return pass_.kind; }
  bool f16() const { return spec().compute_type == DType::kF16; }
  Format FormatOf(Gemm product) const { return layer_.shapes[product].format; }
  bool TakesFp8(Gemm product) const {
    return StoresFp8(FormatOf(product), TileOf(FormatOf(product), pass_.regime));
  }
  const Matrix& FormFor(Gemm product, const Operand& rows) const {
    return f16() || TakesFp8(product) ? rows.quantized : rows.plain;
  }
  Operand& routed_input() { return spec().latent_size > 0 ? scratch_.v : scratch_.x; }

  // Adds quantisation to `work` if any of `takers` needs it, and launches it unless it is empty.
  void Prepare(const Operand& rows, std::initializer_list<Gemm> takers, RowWork work = {});
  // In an F16 layer, turns `count` F32 rows into a product's input.
  void ScaleRows(const Operand& rows, int count);
  void Route();
  void RunExperts();
  void Project(Gemm product, const Operand& input, const Matrix& output);
  ProductWork WorkFor(Gemm product, const Operand& input, const Matrix& output) const;
  void Multiply(std::initializer_list<ProductWork> products);
  void Finalize();

  const DeviceLayer& layer_;
  Scratch scratch_;
  const Batch& batch_;
  Chain chain_;
  Pass pass_;
  PerGemm<bool> runs_ = {};
  int product_launches_ = 0;
};

}  // namespace expertd::gpu
