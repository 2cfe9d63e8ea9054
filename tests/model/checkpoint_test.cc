#include "model/checkpoint/checkpoint.h"

#include <deque>
#include <map>

#include "absl/strings/str_cat.h"
#include "model/checkpoint/options.h"
#include "model/fingerprint.h"
#include "nlohmann/json.hpp"
#include "tensor/safetensors.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

constexpr const char* kLastUp = "model.layers.1.mlp.experts.1.up_proj.weight";

// A qwen3_moe checkpoint of zeros with H = 4, I = 3 and E = 2, whose layer 0 is dense.
class Checkpoint : public FileTest {
 protected:
  Checkpoint() {
    Put("model.layers.0.mlp.up_proj.weight", {9, 4});
    Put("model.layers.1.mlp.gate.weight", {2, 4});
    for (const char* expert : {"model.layers.1.mlp.experts.0.", "model.layers.1.mlp.experts.1."}) {
      Put(absl::StrCat(expert, "gate_proj.weight"), {3, 4});
      Put(absl::StrCat(expert, "up_proj.weight"), {3, 4});
      Put(absl::StrCat(expert, "down_proj.weight"), {4, 3});
    }
  }

  void Put(const std::string& name, const Shape& shape, DType dtype = DType::kBF16,
           std::byte fill = {}) {
    tensors_[name] = {dtype, shape,
                      memory_.emplace_back(SizeOf(dtype) * shape[0] * shape[1], fill)};
  }

  absl::StatusOr<Model> Open(const nlohmann::json& changes = nlohmann::json::object(),
                             const std::string& file = "model.safetensors") {
    nlohmann::json config = {{"model_type", "qwen3_moe"},  {"hidden_size", 4},
                             {"moe_intermediate_size", 3}, {"num_experts", 2},
                             {"num_experts_per_tok", 1},   {"num_hidden_layers", 2},
                             {"mlp_only_layers", {0}}};
    config.update(changes);
    Write("config.json", config.dump());
    EXPECT_THAT(WriteSafetensors(directory() / file, tensors_), IsOk());
    return OpenCheckpoint(directory());
  }

  std::deque<std::vector<std::byte>> memory_;
  std::map<std::string, TensorView> tensors_;
};

TEST_F(Checkpoint, ReadsTheSpecAndTheMoeLayers) {
  const Model model = Open({{"norm_topk_prob", true}, {"quantization_config", nullptr}}).value();
  EXPECT_EQ(model.family, "qwen3_moe");
  EXPECT_THAT(model.weights->layers(), testing::ElementsAre(1));
  EXPECT_EQ(OptionsText(model.weights->spec()), OptionsText({4, 3, 2, 1, {.renormalize = true}}));
  const Model stepped = Open({{"mlp_only_layers", nullptr}, {"decoder_sparse_step", 2}}).value();
  EXPECT_THAT(stepped.weights->layers(), testing::ElementsAre(1));
  EXPECT_FALSE(stepped.weights->spec().router.renormalize);
}

TEST_F(Checkpoint, KeepsAWiderRouterWide) {
  Put("model.layers.1.mlp.gate.weight", {2, 4}, DType::kF32);
  EXPECT_EQ(Open().value().weights->spec().router_type, DType::kF32);
}

TEST_F(Checkpoint, RefusesAConfigByName) {
  EXPECT_THAT(Open({{"model_type", "llama"}}),
              IsInvalid("'llama' is not supported; the families served are afmoe,"));
  EXPECT_THAT(Open({{"hidden_act", "mish"}}), IsInvalid("hidden_act must be one of"));
  EXPECT_THAT(Open({{"num_experts", 1025}}), IsInvalid("experts must be 1 to 1024, got 1025"));
  EXPECT_THAT(Open({{"num_experts_per_tok", 3}}), IsInvalid("per token must be 1 to 2, got 3"));
  EXPECT_THAT(Open({{"norm_topk_prob", nullptr}}), IsInvalid("must be true or false, got null"));
  EXPECT_THAT(Open({{"per_layer_config", {{"1", {{"num_experts_per_tok", 2}}}}}}),
              IsInvalid("per_layer_config sets num_experts_per_tok"));
  EXPECT_THAT(Open({{"configuration_files", {"config.5.0.0.json"}}}),
              IsInvalid("configuration_files"));
  EXPECT_THAT(Open({{"transformers_weights", "../model.safetensors"}}),
              IsInvalid("outside the checkpoint"));
  EXPECT_THAT(Open({{"hidden_size", "4"}}),
              IsInvalid("hidden_size must be a whole number, got \"4\""));
  EXPECT_THAT(Open({{"hidden_size", (1ULL << 63) + 4}}), IsInvalid("hidden_size must be a whole"));
  EXPECT_THAT(Open({{"norm_topk_prob", 1}}), IsInvalid("norm_topk_prob must be true or false"));
  EXPECT_THAT(Open({{"decoder_sparse_step", 0}}), IsInvalid("decoder_sparse_step"));
  EXPECT_THAT(Open({{"mlp_only_layers", {0, 1}}}), IsInvalid("no MoE layers"));
  Write("config.json", "{");
  EXPECT_THAT(OpenCheckpoint(directory()), IsInvalid("config.json: [json.exception.parse_error"));
  EXPECT_THAT(OpenCheckpoint("Qwen/Qwen3-30B-A3B"), IsInvalid("a model is a local folder"));
}

TEST_F(Checkpoint, RefusesAnOptionThatItWouldNotHonour) {
  const auto refuses = [&](const char* family, const char* key, const nlohmann::json& value) {
    EXPECT_THAT(Open({{"model_type", family},
                      {"first_k_dense_replace", 1},
                      {"auto_map", {{"AutoConfig", "own.Config"}}},
                      {key, value}}),
                IsInvalid(absl::StrCat(key, " must be")));
  };
  refuses("deepseek_v2", "norm_topk_prob", true);
  refuses("deepseek_v2", "mlp_bias", true);
  refuses("deepseek_v2", "topk_method", "noaux_tc");
  refuses("deepseek_v3", "scoring_func", "softmax");
  refuses("deepseek_v3", "routed_scaling_factor", 1e300);
  refuses("glm_moe_dsa", "mlp_layer_types", {"sparse"});
  refuses("gpt_oss", "swiglu_limit", {{"__float__", "NaN"}});
  EXPECT_THAT(Open({{"model_type", "expertd"}}), IsInvalid("mlp_only_layers must be left out"));
}

TEST_F(Checkpoint, RefusesOtherFormatsByName) {
  const auto with = [&](const nlohmann::json& quantization) {
    return Open({{"quantization_config", quantization}});
  };
  const auto transform_at = [&](const char* location) {
    const nlohmann::json scheme = {{"apply", {{{"location", location}}}}};
    return with({{"transform_config", {{"config_groups", {{"R1", scheme}}}}}});
  };
  EXPECT_THAT(transform_at("weight_input"), IsOk());
  EXPECT_THAT(transform_at("input"), IsInvalid("'input' is not supported"));
  EXPECT_THAT(with({{"quant_method", "bitnet"}}), IsInvalid("'bitnet' is not supported"));
  EXPECT_THAT(with({{"transform_config", {{"config_groups", 1}}}}), IsInvalid("transform_config"));
  EXPECT_THAT(with({{"weight_block_size", {0, 128}}}), IsInvalid("weight_block_size must be"));
  const std::string absmax = absl::StrCat(kLastUp, ".absmax");
  Put(absmax, {1, 1});
  EXPECT_THAT(Open(), IsInvalid(absmax + " belongs to bitsandbytes"));
  tensors_.erase(absmax);
  Put(kLastUp, {3, 4}, DType::kF8E4M3);
  EXPECT_THAT(with({{"quant_method", "quark"}}), IsInvalid("'quark' is not supported"));
  std::filesystem::rename(directory() / "model.safetensors", directory() / "model.gguf");
  for (const auto& path : {directory(), directory() / "model.gguf"}) {
    EXPECT_THAT(OpenCheckpoint(path), IsInvalid("GGUF is not supported"));
  }
}

TEST_F(Checkpoint, Fp8NeedsItsScalesAndWidensAmongPlainExperts) {
  Put(kLastUp, {3, 4}, DType::kF8E4M3, std::byte{0x40});  // 2
  EXPECT_THAT(Open().value().weights->ReadValues({1, Role::kUp, 1}).value(), testing::Each(2));
  EXPECT_THAT(Open({{"quantization_config", {{"quant_method", "fp8"}}}}),
              IsInvalid("up_proj.weight_scale is missing"));
  const std::string scales = absl::StrCat(kLastUp, "_scale_inv");
  Put(scales, {2, 2}, DType::kU8, std::byte{129});  // 4
  EXPECT_THAT(Open(),
              IsInvalid(scales +
                        " has the shape [2, 2], and quantization_config has no weight_block_size"));
  const Model model = Open({{"quantization_config", {{"weight_block_size", {2, 3}}}}}).value();
  EXPECT_EQ(model.weights->FormatsOf(1)[Gemm::kUp], Format::kBf16);
  EXPECT_THAT(model.weights->ReadValues({1, Role::kUp, 1}).value(), testing::Each(8));
}

TEST_F(Checkpoint, Fp8RefusesALostScaleAndAZeroPoint) {
  Put(kLastUp, {3, 4}, DType::kF8E4M3);
  Put(absl::StrCat(kLastUp, "_scale"), {1, 1});
  Put(absl::StrCat(kLastUp, "_zero_point"), {1, 1}, DType::kF8E4M3);
  EXPECT_THAT(Open(), IsOk());
  Put("model.layers.1.mlp.experts.0.up_proj.weight", {3, 4}, DType::kF8E4M3);
  EXPECT_THAT(Open(), IsInvalid("experts.0.up_proj.weight_scale is missing"));
  Put(absl::StrCat(kLastUp, "_zero_point"), {1, 1}, DType::kF8E4M3, std::byte{1});
  EXPECT_THAT(Open(), IsInvalid("with zero points are not supported"));
}

TEST_F(Checkpoint, NoticesAChangeToAFileThatItHasFinishedReading) {
  const Model model = Open().value();
  EXPECT_THAT(model.check_unchanged(), IsOk());
  Write("model.safetensors", "");
  EXPECT_THAT(model.check_unchanged(), IsInvalid("changed while it was being read"));
}

TEST_F(Checkpoint, ReadsPythonsNumbersAndSurvivesDeepNesting) {
  const std::string deep = std::string(200'000, '[') + std::string(200'000, ']');
  Write("config.json", R"({"limit":[0.0,Infinity,-Infinity,NaN],"deep":)" + deep + "}");
  EXPECT_THAT(OpenCheckpoint(directory()), IsInvalid("model_type is required"));
}

TEST_F(Checkpoint, ACustomLayerRefusesAKeyThatWouldDoNothing) {
  for (const char* key :
       {"output_norm_eps", "latent_norm_gain_center", "norm_topk_eps", "swiglu_alpha"}) {
    const nlohmann::json config = {{"model_type", "expertd"},    {"hidden_size", 4},
                                   {"moe_intermediate_size", 3}, {"num_experts", 2},
                                   {"num_experts_per_tok", 1},   {key, 0.5}};
    Write("config.json", config.dump());
    EXPECT_THAT(OpenCheckpoint(directory()), IsInvalid(absl::StrCat(key, " must be left out")));
  }
}

TEST_F(Checkpoint, RefusesATensorByName) {
  const std::string name = kLastUp;
  Put(name, {4, 3});
  EXPECT_THAT(Open(), IsInvalid(name + ": config.json implies the shape [3, 4], got [4, 3]"));
  Put(name, {3, 4}, DType::kI32);
  EXPECT_THAT(Open(), IsInvalid(name + ": the formats served are BF16, F16 or F32; F8_E4M3;"));
  tensors_.erase(name);
  EXPECT_THAT(Open(), IsInvalid(name + " is missing"));
  Put(name, {3, 4});
  Put("layers.1.mlp.gate.weight", {2, 4});
  EXPECT_THAT(Open(), IsInvalid("are two names for one tensor"));
  tensors_.erase("layers.1.mlp.gate.weight");
  Put("model.layers.1.mlp.shared_expert.up_proj.weight", {3, 4});
  EXPECT_THAT(Open(), IsInvalid("shared_expert.up_proj.weight has no place"));
}

TEST_F(Checkpoint, NeedsOnlyTheShardsThatHoldExperts) {
  EXPECT_THAT(Open({{"unused", 0}}, "shard"), IsInvalid("holds neither"));
  nlohmann::json shards = {{"lm_head.weight", "absent"}};
  for (const auto& [name, tensor] : tensors_) shards[name] = "shard";
  const auto open_with = [&](const char* shard_of_last_up) {
    shards[kLastUp] = shard_of_last_up;
    Write("model.safetensors.index.json", nlohmann::json({{"weight_map", shards}}).dump());
    return OpenCheckpoint(directory());
  };
  EXPECT_THAT(open_with("shard"), IsOk());
  // It sorts after "shard", so its copy of the tensor is the one that would count.
  EXPECT_THAT(open_with("vanished"), IsInvalid("vanished: No such file"));
  EXPECT_THAT(open_with("../shard"), IsInvalid("outside the checkpoint"));
}

TEST_F(Checkpoint, TheFingerprintFollowsWeightsAndOptions) {
  const auto fingerprint = [](const absl::StatusOr<Model>& model) {
    return Fingerprint(*model.value().weights).value();
  };
  const std::string original = fingerprint(Open());
  EXPECT_EQ(fingerprint(Open({{"vocab_size", 9}})), original);
  EXPECT_NE(fingerprint(Open({{"norm_topk_prob", true}})), original);
  Put(kLastUp, {3, 4}, DType::kBF16, std::byte{1});
  EXPECT_NE(fingerprint(Open()), original);
}

}  // namespace
}  // namespace expertd
