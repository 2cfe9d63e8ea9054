// The vector arithmetic of the reference. An empty bias or gain is one that the layer lacks.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "base/parallel.h"
#include "model/layer_spec.h"

namespace expertd::reference {

using Vector = std::vector<double>;

inline double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// A cap of 0 is none.
inline double SoftCap(double x, double cap) { return cap == 0 ? x : cap * std::tanh(x / cap); }

template <typename Value>
Vector RowOf(std::span<const Value> matrix, std::size_t row, std::size_t width) {
  const auto values = matrix.subspan(row * width, width);
  return {values.begin(), values.end()};
}

// W v + bias.
inline Vector Apply(const std::vector<float>& matrix, const Vector& v,
                    const std::vector<float>& bias = {}) {
  Vector y(matrix.size() / v.size());
  ForEachRun(std::ssize(y), std::ssize(v), [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t row = first; row < first + count; ++row) {
      double sum = bias.empty() ? 0 : bias[row];
      for (std::size_t i = 0; i < v.size(); ++i) sum += matrix[row * v.size() + i] * v[i];
      y[row] = sum;
    }
  });
  return y;
}

inline Vector Times(Vector v, double factor) {
  for (double& value : v) value *= factor;
  return v;
}

inline Vector WithGain(Vector v, const Norm& norm, const std::vector<float>& gain) {
  for (std::size_t i = 0; i < gain.size(); ++i) v[i] *= double{gain[i]} + norm.gain_center;
  return v;
}

// Leaves out the gain.
inline Vector Normalized(const Vector& v, const Norm& norm) {
  if (!norm.enabled) return v;
  double squares = 0;
  for (const double value : v) squares += value * value;
  return Times(v, 1 / std::sqrt(squares / static_cast<double>(v.size()) + norm.epsilon));
}

inline void Add(Vector& sum, const Vector& v) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += v[i];
}

}  // namespace expertd::reference
