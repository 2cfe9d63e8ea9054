// A token's bits depend on nothing but the token.
#include <cmath>
#include <limits>
#include <set>

#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

using Invariance = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Invariance);

constexpr int kHidden = kRaggedSpec.hidden_size;

TEST_P(Invariance, ATokenHasTheSameBitsAloneAndInAnyBatch) {
  for (const DType compute_type : {DType::kBF16, DType::kF16}) {
    // Wide enough that each of the router's warps has several k-tiles.
    const LayerSpec spec = {.hidden_size = 1096,
                            .expert_width = 72,
                            .num_experts = 40,
                            .top_k = 3,
                            .compute_type = compute_type,
                            .router_type = DType::kBF16};
    LoadedLayer layer(NewBackend(), spec, 5000);
    const std::vector<float> x = RandomTokens(spec, 5000, 1);
    const std::vector<float> all = layer.Run(x).output;
    for (const int tokens : {1, 2, 9, 100}) {
      for (const int first : {0, 1234, 5000 - tokens}) {
        EXPECT_TRUE(SameBits(layer.Run(RowsOf(x, spec.hidden_size, first, tokens)).output,
                             RowsOf(all, spec.hidden_size, first, tokens)))
            << tokens << " tokens from " << first;
      }
    }
  }
}

// With one expert, T is the number of its rows, so this passes through every width of every tile,
// and every switch between kernels.
TEST_P(Invariance, NoBatchSizeIsSpecial) {
  // In BF16, a GPU squeezes the down matrix and keeps the other, with its padding, plain.
  const LayerSpec spec = {.hidden_size = 160, .expert_width = 192, .num_experts = 1, .top_k = 1};
  const std::vector<float> x = RandomTokens(spec, 530, 2);
  for (const Format format : {Format::kBf16, Format::kFp8Block, Format::kMxfp4}) {
    LoadedLayer layer(NewBackend(), spec, 530, format);
    const std::vector<float> all = layer.Run(x).output;
    for (int tokens = 1; tokens < 530; ++tokens) {
      ASSERT_TRUE(
          SameBits(layer.Run(RowsOf(x, 160, 0, tokens)).output, RowsOf(all, 160, 0, tokens)))
          << tokens << " tokens of " << FormatName(format);
    }
  }
}

// Masked routes hold the mean load, and so the kind of tile, while one expert's rows pass through
// every width.
TEST_P(Invariance, NoExpertsLoadIsSpecial) {
  for (const Format format : {Format::kBf16, Format::kF16, Format::kFp8Block, Format::kMxfp4}) {
    for (const bool gated : {true, false}) {
      // In BF16 the down matrix is squeezed, and has one k-tile or two.
      const int width = IsQuantized(format) ? 160 : (gated ? 64 : 128);
      LayerSpec spec = {160, width, 4, 1, {}, {.gated = gated}};
      if (format == Format::kF16) spec.compute_type = DType::kF16;
      LoadedLayer layer(NewBackend(), spec, 660, format);
      const std::vector<float> x = RandomTokens(spec, 660, 2);
      const auto run = [&](int tokens, int rows) {
        Form form = {.top_k = 1, .ids = std::vector(rows, 3), .weights = std::vector(tokens, 1.0F)};
        form.ids.resize(tokens, kNoExpert);
        return layer.Run(RowsOf(x, 160, 0, tokens), form).output;
      };
      const std::vector<float> all = run(660, 660);
      for (const int tokens : {80, 330, 660}) {
        for (int rows = 3; rows <= std::min(tokens, 330); rows += 7) {
          ASSERT_TRUE(SameBits(RowsOf(run(tokens, rows), 160, 0, rows), RowsOf(all, 160, 0, rows)))
              << rows << " of " << tokens << " in " << FormatName(format);
        }
      }
    }
  }
}

// Repeated ids can give one expert several token tiles, however few the tokens.
TEST_P(Invariance, ACallersRoutesHaveTheSameBitsInAFewTokensAndInMany) {
  constexpr int kTokens = 40;
  constexpr int kWidth = kBlockedSpec.hidden_size;
  for (const Format format : Bf16LayerFormats()) {
    LayerSpec spec = kBlockedSpec;
    spec.shared_width = 96;
    spec.weight_on_input = format == Format::kBf16;
    LoadedLayer layer(NewBackend(), spec, 400, format);
    const std::vector<float> x = RandomTokens(spec, kTokens, 2);
    for (const int top_k : {1, 5, 16}) {
      for (const int experts : {1, 3, spec.num_experts}) {
        const auto run = [&](int tokens) {
          Form form = {.top_k = top_k};
          for (int slot = 0; slot < tokens * top_k; ++slot) {
            form.ids.push_back(slot % 7 == 0 ? kNoExpert : slot * 5 % experts);
            form.weights.push_back(static_cast<float>(slot % 11) / 8);
          }
          return layer.Run(RowsOf(x, kWidth, 0, tokens), form).output;
        };
        const std::vector<float> all = run(kTokens);
        for (const int tokens : {1, 2, 4, 9, 16}) {
          ASSERT_TRUE(SameBits(run(tokens), RowsOf(all, kWidth, 0, tokens)))
              << tokens << " x " << top_k << " on " << experts << " in " << FormatName(format);
        }
      }
    }
  }
}

// These sizes pass through every tile of the router, and both ways to make a plan.
TEST_P(Invariance, EveryRouterTileGivesTheSameRoutes) {
  for (const DType router_type : {DType::kBF16, DType::kF32}) {
    LayerSpec spec = {.hidden_size = 1224, .expert_width = 8, .num_experts = 200, .top_k = 2};
    spec.router_type = router_type;
    LoadedLayer layer(NewBackend(), spec, 4500);
    const std::vector<float> x = RandomTokens(spec, 4500, 2);
    const std::vector<float> all = layer.Run(x).weights;
    for (const int tokens : {1, 8, 9, 16, 17, 40, 41, 640, 641, 2112, 2113}) {
      EXPECT_TRUE(
          SameBits(layer.Run(RowsOf(x, 1224, 0, tokens)).weights, RowsOf(all, 2, 0, tokens)))
          << tokens;
    }
  }
}

TEST_P(Invariance, SlotsAround65536KeepTheirBits) {
  const LayerSpec spec = {.hidden_size = 64, .expert_width = 16, .num_experts = 16, .top_k = 16};
  LoadedLayer layer(NewBackend(), spec, 4097);
  const std::vector<float> x = RandomTokens(spec, 4097, 2);
  const std::vector<float> all = layer.Run(x).output;
  for (const int tokens : {4095, 4096}) {
    EXPECT_TRUE(SameBits(layer.Run(RowsOf(x, 64, 4097 - tokens, tokens)).output,
                         RowsOf(all, 64, 4097 - tokens, tokens)));
  }
}

TEST_P(Invariance, NoneOf1024IdenticalTokensIsDropped) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 1024);
  const std::vector<float> token = RandomTokens(kRaggedSpec, 1, 3);
  const auto repeated = [](const std::vector<float>& row) {
    std::vector<float> rows;
    for (int t = 0; t < 1024; ++t) rows.insert(rows.end(), row.begin(), row.end());
    return rows;
  };
  EXPECT_TRUE(SameBits(layer.Run(repeated(token)).output, repeated(layer.Run(token).output)));
}

TEST_P(Invariance, SegmentsConvertTheirOwnTypes) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 150);
  std::vector<float> x = RandomTokens(kRaggedSpec, 150, 3);
  RoundTo(DType::kF8E4M3, x);  // Now every input type holds it.
  std::vector<float> expected = layer.Run(x).output;
  const Form form = {
      .tokens_per_segment = 2,
      .input_types = {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3, DType::kBF16},
      .output_types = {DType::kF32, DType::kBF16, DType::kF16, DType::kF32}};
  for (std::int64_t t = 0; t < 150; ++t) {
    RoundTo(form.output_types[t / 2 % 4], std::span(expected).subspan(t * kHidden, kHidden));
  }
  EXPECT_TRUE(SameBits(layer.Run(x, form).output, expected));
}

TEST_P(Invariance, InputsAreRoundedToTheComputeType) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 4);
  std::vector<float> x = RandomTokens(kRaggedSpec, 4, 4);
  const std::vector<float> expected = layer.Run(x).output;
  for (float& value : x) value *= 1.0005F;
  EXPECT_TRUE(SameBits(layer.Run(x).output, expected));
}

TEST_P(Invariance, TheRoutersOwnRoutesGiveTheSameBits) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 70);
  const std::vector<float> x = RandomTokens(kRaggedSpec, 70, 5);
  const LoadedLayer::Result routed = layer.Run(x);
  const Form routes = {
      .top_k = 3, .ids = routed.ids, .weights = routed.weights, .tokens_per_segment = 9};
  EXPECT_TRUE(SameBits(layer.Run(x, routes).output, routed.output));
}

// It uses every buffer of scratch memory.
LayerSpec FullSpec() {
  LayerSpec spec = kBlockedSpec;
  spec.router = {.separate_input = true, .input_norm = {true, 1e-6F}};
  spec.latent_size = 224;
  spec.latent_norm = spec.output_norm = {true, 1e-6F, true};
  spec.shared_width = 96;
  spec.shared_gated = true;
  return spec;
}

void ForEachLayer(const std::function<void(const LayerSpec&, Format)>& visit) {
  visit(kRaggedSpec, Format::kBf16);
  for (const Format format : {Format::kBf16, Format::kFp8Block, Format::kMxfp4}) {
    SCOPED_TRACE(FormatName(format));
    visit(FullSpec(), format);
  }
  LayerSpec f16 = FullSpec();
  f16.compute_type = DType::kF16;
  visit(f16, Format::kF16);
  LayerSpec squeezable = FullSpec();  // With no padded columns, a GPU holds it in 12 bits.
  squeezable.hidden_size = 448;
  squeezable.expert_width = squeezable.latent_size = 192;
  squeezable.shared_width = 64;
  visit(squeezable, Format::kBf16);
}

TEST_P(Invariance, ANonFiniteRowSpoilsOnlyItself) {
  ForEachLayer([](const LayerSpec& spec, Format format) {
    const int hidden = spec.hidden_size;
    LoadedLayer layer(NewBackend(), spec, 3, format);
    std::vector<float> x = RandomTokens(spec, 3, 6);
    const std::vector<float> clean = layer.Run(x).output;
    for (const float poison : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
      x[hidden + 5] = poison;
      const LoadedLayer::Result result = layer.Run(x);
      const std::set ids(result.ids.begin() + 3, result.ids.begin() + 6);
      EXPECT_THAT(ids, testing::SizeIs(3));
      EXPECT_THAT(ids, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(12))));
      EXPECT_FALSE(std::isfinite(result.output[hidden]));
      for (const int t : {0, 2}) {
        EXPECT_TRUE(SameBits(RowsOf(result.output, hidden, t, 1), RowsOf(clean, hidden, t, 1)));
      }
    }
  });
}

// On a GPU these sizes take each kind of tile in turn. It is small enough for a race checker.
TEST_P(Invariance, EveryKindOfTileGivesTheSameBits) {
  ForEachLayer([](LayerSpec spec, Format format) {
    spec.hidden_size += 1280;  // More k-tiles than any ring has stages.
    LoadedLayer layer(NewBackend(), spec, 660, format);
    const std::vector<float> x = RandomTokens(spec, 660, 1);
    const std::vector<float> all = layer.Run(x).output;
    for (const int tokens : {3, 40, 200}) {
      EXPECT_TRUE(SameBits(layer.Run(RowsOf(x, spec.hidden_size, 0, tokens)).output,
                           RowsOf(all, spec.hidden_size, 0, tokens)));
    }
  });
}

TEST_P(Invariance, DirtyScratchLeavesNoTrace) {
  ForEachLayer([](const LayerSpec& spec, Format format) {
    LoadedLayer used(NewBackend(), spec, 300, format);
    used.Run(std::vector(std::size_t{300} * spec.hidden_size, std::nanf("")));
    for (const int tokens : {8, 1, 4, 2, 250}) {
      const std::vector<float> x = RandomTokens(spec, tokens, tokens);
      EXPECT_TRUE(
          SameBits(used.Run(x).output, LoadedLayer(NewBackend(), spec, 300, format).Run(x).output));
    }
  });
}

TEST_P(Invariance, RepeatsFindNoRace) {
  ForEachLayer([](const LayerSpec& spec, Format format) {
    LoadedLayer layer(NewBackend(), spec, 700, format);
    const bool cpu = GetParam() == "cpu";
    for (const auto& [tokens, repeats] :
         {std::pair(3, cpu && spec.shared_gated ? 500 : 10'000), std::pair(700, cpu ? 6 : 300)}) {
      const std::array inputs = {RandomTokens(spec, tokens, 7), RandomTokens(spec, tokens, 8)};
      const std::array expected = {layer.Run(inputs[0]).output, layer.Run(inputs[1]).output};
      for (int i = 0; i < repeats; ++i) {
        ASSERT_TRUE(SameBits(layer.Run(inputs[i % 2]).output, expected[i % 2])) << "repeat " << i;
      }
    }
  });
}

TEST(CpuBackend, TheThreadCountChangesNoBit) {
  const std::vector<float> x = RandomTokens(kRaggedSpec, 200, 9);
  EXPECT_TRUE(SameBits(LoadedLayer(cpu::CreateCpuBackend(1), kRaggedSpec, 200).Run(x).output,
                       LoadedLayer(cpu::CreateCpuBackend(5), kRaggedSpec, 200).Run(x).output));
}

}  // namespace
}  // namespace expertd
