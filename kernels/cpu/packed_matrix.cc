#include "kernels/cpu/packed_matrix.h"

namespace expertd::cpu {

PackedMatrix::PackedMatrix(const LayerSpec& spec, Role role)
    : shape_(ShapeOf(spec, role)),
      dtype_(role == Role::kRouter ? spec.router_type : spec.compute_type),
      gated_(role == Role::kGate || role == Role::kUp),
      outputs_per_panel_(PanelWidth() / (gated_ ? 2 : 1)),
      panel_bytes_(SizeOf(dtype_) * shape_.inputs * PanelWidth()) {}

template <typename Element>
void PackedMatrix::PackElements(const Element* matrix, int first_lane, int threads) {
  const std::int64_t width = PanelWidth();
  const std::int64_t inputs = shape_.inputs;
#pragma omp parallel for num_threads(threads)
  for (int p = 0; p < panels(); ++p) {
    Element* lanes = reinterpret_cast<Element*>(&data_[p * panel_bytes_]) + first_lane;
    for (std::int64_t i = 0; i < inputs; ++i) {
      for (int lane = 0; lane < outputs_per_panel_; ++lane) {
        const int output = p * outputs_per_panel_ + lane;
        lanes[i * width + lane] = output < shape_.outputs ? matrix[output * inputs + i] : 0;
      }
    }
  }
}

void PackedMatrix::Pack(Role role, const void* matrix, int threads) {
  if (!data_) data_ = std::make_unique_for_overwrite<std::byte[]>(bytes());
  const int first_lane = role == Role::kUp ? outputs_per_panel_ : 0;
  if (dtype_ == DType::kF32) {
    PackElements(static_cast<const float*>(matrix), first_lane, threads);
  } else {
    PackElements(static_cast<const std::uint16_t*>(matrix), first_lane, threads);
  }
}

}  // namespace expertd::cpu
