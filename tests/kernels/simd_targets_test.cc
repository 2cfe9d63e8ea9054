#include <hwy/targets.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/panels.h"
#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

TEST(CpuBackend, EverySimdTargetOfThisMachineMatchesTheReference) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    SCOPED_TRACE(cpu::SimdTarget());
    for (const DType compute_type : {DType::kBF16, DType::kF16}) {
      LayerSpec spec = kRaggedSpec;
      spec.compute_type = compute_type;
      spec.router_type = DType::kF32;
      EXPECT_THAT(LoadedLayer(cpu::CreateCpuBackend(2), spec, 60).Check(RandomTokens(spec, 60, 1)),
                  IsOk());
    }
    for (const Format format : {Format::kFp8Block, Format::kMxfp4, Format::kNvfp4, Format::kInt8,
                                Format::kInt4Group64, Format::kInt4Group32Symmetric}) {
      LoadedLayer layer(cpu::CreateCpuBackend(2), kBlockedSpec, 60, format);
      for (const int tokens : {1, 60}) {
        EXPECT_THAT(layer.Check(RandomTokens(kBlockedSpec, tokens, 1)), IsOk());
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace expertd
