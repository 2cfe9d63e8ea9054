// Offsets past 32 bits. These take 10 GB, so they run only when EXPERTD_LARGE_TESTS is set.
#include <cstdlib>

#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

class Large : public DeviceTest {
 protected:
  void SetUp() override {
    if (std::getenv("EXPERTD_LARGE_TESTS") == nullptr) {
      GTEST_SKIP() << "EXPERTD_LARGE_TESTS is not set";
    }
    DeviceTest::SetUp();
  }
};
EXPERTD_ON_EVERY_DEVICE(Large);

TEST_P(Large, ExpertsPastFourGibibytesAreRight) {
  const LayerSpec spec = {4096, 4096, 66, 1};
  EXPECT_THAT(LoadedLayer(NewBackend(), spec, 1)
                  .Check(RandomTokens(spec, 1, 1), {.top_k = 1, .ids = {65}, .weights = {1}}),
              IsOk());
}

TEST_P(Large, TheLastRowsOfAHugeBatchEqualASmallCalls) {
  constexpr int kTokens = 4200;
  const LayerSpec spec = {kMaxHiddenSize, 32, 32, kMaxTopK};
  static_assert(std::int64_t{kTokens} * kMaxTopK * kMaxHiddenSize > 1LL << 31,
                "offsets must pass 32 bits");
  LoadedLayer layer(NewBackend(), spec, kTokens);
  const std::vector<float> x = RandomTokens(spec, kTokens, 2);
  const std::vector<float> all = layer.Run(x).output;
  EXPECT_TRUE(SameBits(layer.Run(RowsOf(x, kMaxHiddenSize, kTokens - 3, 3)).output,
                       RowsOf(all, kMaxHiddenSize, kTokens - 3, 3)));
}

}  // namespace
}  // namespace expertd
