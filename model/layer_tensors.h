// The tensors that a LayerSpec calls for, and the GEMMs that they form.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "model/layer_spec.h"

namespace expertd {

// A matrix [outputs, inputs] is row-major and applied as y = W x. A vector is a matrix [n, 1].
enum class Role : std::uint8_t {
  // One for each expert.
  kGate,      // [I, D]
  kUp,        // [I, D]
  kDown,      // [D, I]
  kGateBias,  // [I]
  kUpBias,    // [I]
  kDownBias,  // [D]
  // The other large matrices.
  kSharedGate,  // [S, H]
  kSharedUp,    // [S, H]
  kSharedDown,  // [H, S]
  kLatentIn,    // [D, H]
  kLatentOut,   // [H, D]
  // The parameters: small, and never rounded.
  kRouter,         // [E, H]
  kRouterGain,     // [H]
  kRouterBias,     // [E]
  kSelectionBias,  // [E]
  kExpertScales,   // [E]
  kSharedWeight,   // [1, H]
  kLatentGain,     // [D]
  kOutputGain,     // [D]
  kSumGain,        // [D]
};

inline constexpr int kNumRoles = static_cast<int>(Role::kSumGain) + 1;

constexpr bool IsPerExpert(Role role) { return role <= Role::kDownBias; }
constexpr bool IsParameter(Role role) { return role >= Role::kRouter; }
constexpr bool IsVector(Role role) {
  return (role >= Role::kGateBias && role <= Role::kDownBias) ||
         (role > Role::kRouter && role != Role::kSharedWeight);
}
// The matrices of the GEMMs, which alone may be quantised.
constexpr bool IsLarge(Role role) { return !IsVector(role) && !IsParameter(role); }

struct MatrixId {
  int layer = 0;
  Role role = Role::kRouter;
  int expert = 0;  // 0 unless the role is per expert.

  auto operator<=>(const MatrixId&) const = default;
};

struct MatrixShape {
  int outputs = 0;
  int inputs = 0;

  constexpr std::int64_t elements() const { return std::int64_t{outputs} * inputs; }
  bool operator==(const MatrixShape&) const = default;
};

// With no elements if the layer lacks the role.
MatrixShape ShapeOf(const LayerSpec& spec, Role role);

// Every stored tensor of one layer.
std::vector<MatrixId> MatricesOf(const LayerSpec& spec, int layer);

// The GEMMs that run on weights in a format. "Up" includes the gate and the activation.
enum class Gemm : std::uint8_t { kUp, kDown, kSharedUp, kSharedDown, kLatentIn, kLatentOut };

inline constexpr std::array kGemms = {Gemm::kUp,         Gemm::kDown,     Gemm::kSharedUp,
                                      Gemm::kSharedDown, Gemm::kLatentIn, Gemm::kLatentOut};

constexpr bool IsRouted(Gemm gemm) { return gemm <= Gemm::kDown; }
constexpr bool IsShared(Gemm gemm) { return gemm == Gemm::kSharedUp || gemm == Gemm::kSharedDown; }
constexpr bool IsActivated(Gemm gemm) { return gemm == Gemm::kUp || gemm == Gemm::kSharedUp; }

template <typename Value>
struct PerGemm : std::array<Value, kGemms.size()> {
  Value& operator[](Gemm gemm) { return this->at(static_cast<int>(gemm)); }
  const Value& operator[](Gemm gemm) const { return this->at(static_cast<int>(gemm)); }
};

// One matrix of a GEMM.
struct Factor {
  Role weights = Role::kUp;
  std::optional<Role> bias;
};

struct GemmSpec {
  MatrixShape shape;            // Of each factor.
  std::vector<Factor> factors;  // A gate and an up matrix, or one matrix; none if it is absent.

  bool gated() const { return factors.size() == 2; }
  bool biased() const { return !factors.empty() && factors[0].bias; }
};

GemmSpec SpecOf(const LayerSpec& spec, Gemm gemm);

}  // namespace expertd
