#include "server/checkpoint/checkpoint.h"

#include <deque>
#include <map>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "server/checkpoint/fingerprint.h"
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
  EXPECT_THAT(model.weights->spec(),
              testing::FieldsAre(4, 3, 2, 1, true, DType::kBF16, DType::kBF16));
  const Model stepped = Open({{"mlp_only_layers", nullptr}, {"decoder_sparse_step", 2}}).value();
  EXPECT_THAT(stepped.weights->layers(), testing::ElementsAre(1));
  EXPECT_FALSE(stepped.weights->spec().renormalize);
}

TEST_F(Checkpoint, KeepsAWiderRouterWide) {
  Put("model.layers.1.mlp.gate.weight", {2, 4}, DType::kF32);
  EXPECT_EQ(Open().value().weights->spec().router_type, DType::kF32);
}

TEST_F(Checkpoint, RefusesAConfigByName) {
  EXPECT_THAT(Open({{"model_type", "llama"}}),
              IsInvalid("'llama' is not supported; the families served are granitemoe,"));
  EXPECT_THAT(Open({{"hidden_act", "gelu"}}), IsInvalid("hidden_act 'gelu'"));
  EXPECT_THAT(Open({{"quantization_config", {{"quant_method", "awq"}}}}),
              IsInvalid("quantization_config"));
  EXPECT_THAT(Open({{"num_experts", 1025}}), IsInvalid("experts must be 1 to 1024, got 1025"));
  EXPECT_THAT(Open({{"num_experts_per_tok", 3}}), IsInvalid("per token must be 1 to 2, got 3"));
  EXPECT_THAT(Open({{"num_local_experts", 4}}),
              IsInvalid("num_local_experts is 4 but num_experts is 2"));
  EXPECT_THAT(Open({{"hidden_size", "4"}}),
              IsInvalid("hidden_size must be a whole number, got \"4\""));
  EXPECT_THAT(Open({{"norm_topk_prob", 1}}), IsInvalid("norm_topk_prob must be true or false"));
  EXPECT_THAT(Open({{"decoder_sparse_step", 0}}), IsInvalid("decoder_sparse_step"));
  EXPECT_THAT(Open({{"mlp_only_layers", {0, 1}}}), IsInvalid("no MoE layers"));
  Write("config.json", "{");
  EXPECT_THAT(OpenCheckpoint(directory()), IsInvalid("config.json: [json.exception.parse_error"));
  EXPECT_THAT(OpenCheckpoint("Qwen/Qwen3-30B-A3B"), IsInvalid("a model is a local folder"));
}

TEST_F(Checkpoint, RefusesATensorByName) {
  const std::string name = kLastUp;
  Put(name, {4, 3});
  EXPECT_THAT(Open(), IsInvalid(name + ": config.json implies the shape [3, 4], got [4, 3]"));
  Put(name, {3, 4}, DType::kI32);
  EXPECT_THAT(Open(), IsInvalid(name + ": expected BF16, F16 or F32, got I32"));
  Put(name, {3, 4}, DType::kF16);
  EXPECT_THAT(Open(), IsInvalid(name + " is F16"));
  tensors_.erase(name);
  EXPECT_THAT(Open(), IsInvalid(name + " is missing"));
  Put(name, {3, 4});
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
  EXPECT_THAT(open_with("absent"), IsInvalid("absent: No such file"));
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
