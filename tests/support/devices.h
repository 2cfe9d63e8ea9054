// Running a test on every backend.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/devices/devices.h"
#include "model/demo.h"
#include "tensor/dtype.h"

namespace expertd {

// The parameter is the device's name. With no GPU the "cuda" tests skip, unless
// EXPERTD_REQUIRE_GPU is set.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const absl::Status status = OpenDevice(GetParam()).status();
    if (status.ok()) return;
    if (std::getenv("EXPERTD_REQUIRE_GPU") != nullptr) FAIL() << status;
    GTEST_SKIP() << status;
  }

  static std::unique_ptr<Backend> NewBackend() { return OpenDevice(GetParam()).value().backend; }
};

#define EXPERTD_ON_DEVICES(Suite, ...)                                   \
  INSTANTIATE_TEST_SUITE_P(Devices, Suite, testing::Values(__VA_ARGS__), \
                           [](const auto& device) { return device.param; })
#define EXPERTD_ON_EVERY_DEVICE(Suite) EXPERTD_ON_DEVICES(Suite, "cpu", "cuda")

inline std::vector<float> RandomValues(std::int64_t count, std::uint64_t seed) {
  std::vector<float> values(count);
  FillNormal(seed, 1, DType::kF32, std::as_writable_bytes(std::span(values)));
  return values;
}

// Normal values [tokens, H] that the layer's compute type holds exactly.
inline std::vector<float> RandomTokens(const LayerSpec& spec, int tokens, std::uint64_t seed) {
  std::vector<float> x = RandomValues(std::int64_t{tokens} * spec.hidden_size, seed);
  RoundTo(spec.compute_type, x);
  return x;
}

inline std::span<const float> RowsOf(std::span<const float> matrix, std::int64_t width, int first,
                                     int count) {
  return matrix.subspan(first * width, count * width);
}

// Compares bits, and names the first element that differs.
inline testing::AssertionResult SameBits(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size()) {
    return testing::AssertionFailure() << "sizes " << a.size() << ", " << b.size();
  }
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (std::bit_cast<std::uint32_t>(a[i]) != std::bit_cast<std::uint32_t>(b[i])) {
      return testing::AssertionFailure() << "element " << i << ": " << a[i] << " against " << b[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace expertd
