// Which function lies between an expert's two matrices.
#pragma once

#include <cstdint>

namespace expertd {

enum class Function : std::uint8_t {
  kSilu,
  kGeluTanh,
  kGeluErf,
  kRelu,
  kReluSquared,
  kSigmoid,
  kTanh,
  kClampedSilu,  // With g = min(gate, limit): g * sigmoid(alpha * g) * (clamp(up) + up_offset).
  kCappedSilu,   // min(silu(gate), limit) * clamp(up).
  kSitu,  // cap(gate, limit) * sigmoid(gate) * cap(up, up_limit), with cap(x, c) = c tanh(x/c).
};

struct Activation {
  Function function = Function::kSilu;
  // Whether the value is function(gate) * up. Otherwise it is function(up), and there is no gate.
  bool gated = true;
  // For the last three functions. clamp(up) lies between -limit and limit.
  float limit = 0;
  float alpha = 1;
  float up_offset = 0;
  float up_limit = 0;  // With 0, `up` has no cap.

  constexpr bool clamps() const { return function >= Function::kClampedSilu; }
};

inline constexpr Function kLastFunction = Function::kSitu;

// With the constants that published models use.
inline constexpr Activation kClampedSwiglu = {
    .function = Function::kClampedSilu, .limit = 7, .alpha = 1.702F, .up_offset = 1};

}  // namespace expertd
