#include "tests/fuzz/checkpoint_examples.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "model/checkpoint/block_tensors.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/tensor_names.h"
#include "model/formats.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

// What each adds to the sizes.
const Json& Families() {
  static const Json families = Json::parse(R"([
    {"model_type": "deepseek_v2", "n_shared_experts": 1, "topk_method": "group_limited_greedy",
     "n_group": 1, "topk_group": 1},
    {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1},
    {"model_type": "expertd", "gated": false, "hidden_act": "relu2", "moe_layers": [0]},
    {"model_type": "expertd", "expert_bias": true, "router_bias": true, "moe_latent_size": 32,
     "latent_norm": true, "latent_norm_eps": 1e-5, "scoring_func": "sigmoid"},
    {"model_type": "gemma4_text", "enable_moe_block": true},
    {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse"]},
    {"model_type": "gpt_oss", "swiglu_limit": 7},
    {"model_type": "granitemoeshared", "shared_intermediate_size": 32},
    {"model_type": "lfm2_moe", "num_dense_layers": 0},
    {"model_type": "llama4", "interleave_moe_layer_step": 1},
    {"model_type": "minimax_m2"},
    {"model_type": "muse_spark", "moe_hidden_size": 32, "output_multiplier": 0.5},
    {"model_type": "nemotron_h", "hybrid_override_pattern": "E",
     "moe_shared_expert_intermediate_size": 32},
    {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32, "mlp_only_layers": []}])");
  return families;
}

// The header of a layer's tensors, in a layout and formats that the dice choose.
class Header {
 public:
  Header(const Architecture& architecture, std::string method, MatrixShape fp8_block, Dice& dice)
      : architecture_(architecture),
        method_(std::move(method)),
        fp8_block_(fp8_block),
        dice_(dice) {
    const bool gated = architecture.spec.activation.gated;
    bool fused = false;
    for (int number = 0; number < kNumRoles; ++number) {
      const auto role = static_cast<Role>(number);
      const bool up = role == Role::kUp || role == Role::kUpBias || role == Role::kSharedUp;
      if (ShapeOf(architecture.spec, role).elements() == 0 || (up && gated && fused)) continue;
      std::vector<TensorName> names = NamesOf(role);
      if (up) std::erase_if(names, [](const TensorName& name) { return name.fused; });
      std::erase_if(names,
                    [&](const TensorName& name) { return !PlaceOf(architecture, PathOf(name)); });
      const TensorName name = dice.Pick(names);
      fused = name.fused;
      AddRole(role, name);
    }
  }

  Json tensors = Json::object();

 private:
  std::string PathOf(const TensorName& name) const {
    return absl::StrCat(root_, "layers.", architecture_.layers[0], ".", architecture_.block,
                        name.pattern);
  }

  void AddRole(Role role, const TensorName& name) {
    const std::string path = PathOf(name);
    const bool stacked = IsPerExpert(role) && !path.contains("$0");
    MatrixShape shape = ShapeOf(architecture_.spec, role);
    if (name.fused) shape.outputs *= 2;
    const int copies = IsPerExpert(role) && !stacked ? architecture_.spec.num_experts : 1;
    for (int expert = 0; expert < copies; ++expert) {
      AddMatrix(absl::StrReplaceAll(path, {{"$0", absl::StrCat(expert)}}), role, shape, stacked);
    }
  }

  void AddMatrix(std::string name, Role role, MatrixShape shape, bool stacked) {
    const auto add = [&](const char* suffix, DType dtype, Shape extents) {
      if (stacked) extents.insert(extents.begin(), architecture_.spec.num_experts);
      std::int64_t bytes = SizeOf(dtype);
      for (const std::int64_t extent : extents) bytes *= extent;
      const std::int64_t begin = std::exchange(end_, end_ + bytes);
      tensors[name + suffix] = {
          {"dtype", NameOf(dtype)}, {"shape", extents}, {"data_offsets", {begin, end_}}};
    };
    const bool transposed = stacked && transposed_;
    const auto oriented = [&](MatrixShape sides) {
      return transposed ? Shape{sides.inputs, sides.outputs} : Shape{sides.outputs, sides.inputs};
    };
    const DType dtype = IsVector(role) || dice_.OneIn(10) ? AnyFloat() : dtype_;
    if (IsVector(role)) return add("", dtype, {shape.outputs});
    if (method_ == "fp8" && dtype == DType::kU8 &&
        shape.inputs % InfoOf(Format::kMxfp4).weights.block.inputs == 0) {
      const int groups = shape.inputs / InfoOf(Format::kMxfp4).weights.block.inputs;
      add("_blocks", dtype,
          {shape.outputs, groups, InfoOf(Format::kMxfp4).weights.block.inputs / 2});
      return add("_scales", dice_.Pick({dtype, DType::kF8E8M0}), {shape.outputs, groups});
    }
    const int groups = shape.inputs / 16;
    const int words = shape.inputs / 8;
    const int output_words = shape.outputs / 8;
    const bool packs = shape.inputs % 16 == 0 && shape.outputs % 8 == 0;
    if (method_ == "gptq" || method_ == "awq") {
      if (!packs) return add("", AnyFloat(), oriented(shape));
      if (name.ends_with(".weight")) name.resize(name.rfind('.'));
      add(".qweight", DType::kI32,
          method_ == "awq" ? Shape{shape.inputs, output_words} : Shape{words, shape.outputs});
      add(".qzeros", DType::kI32, {groups, output_words});
      return add(".scales", DType::kF16, {groups, shape.outputs});
    }
    if (method_.empty() && packs && dice_.OneIn(3)) {
      add("", DType::kU8, oriented({shape.outputs, shape.inputs / 2}));
      add("_scale", DType::kF8E4M3, oriented({shape.outputs, groups}));
      return add(dice_.Pick({"_scale_2", "_global_scale"}), AnyFloat(), {});
    }
    if (method_.empty() && packs && dice_.OneIn(2)) {
      const int bytes = dice_.From(1, 2);  // For two weights.
      add("_packed", DType::kI32, {shape.outputs, std::int64_t{words} * bytes});
      add("_zero_point", DType::kI32, {std::int64_t{output_words} * bytes, 1});
      return add("_scale", AnyFloat(), {shape.outputs, 1});
    }
    if (IsFloat(dtype)) return add("", dtype, oriented(shape));
    add("", DType::kF8E4M3, oriented(shape));
    const Shape sides = oriented(shape);
    const Shape grid = {CeilDiv(sides[0], fp8_block_.outputs),
                        CeilDiv(sides[1], fp8_block_.inputs)};
    add("_scale", AnyFloat(),
        dice_.Pick({Shape{}, Shape{shape.outputs, 1}, grid, Shape{grid[0], 1, grid[1], 1}}));
  }

  DType AnyFloat() { return dice_.Pick({DType::kBF16, DType::kF16, DType::kF32}); }

  const Architecture& architecture_;
  const std::string method_;
  const MatrixShape fp8_block_;
  Dice& dice_;
  std::int64_t end_ = 0;  // Of the tensors so far.
  const char* root_ = dice_.Pick({"", "model.", "model.language_model."});
  const bool transposed_ = dice_.OneIn(2);
  const DType dtype_ = dice_.Pick({AnyFloat(), DType::kF8E4M3, DType::kF8E4M3, DType::kU8});
};

}  // namespace

std::string ExampleCheckpoint(Dice& dice) {
  const int width = dice.Pick({1, 3, 6, 32, 32});
  const MatrixShape block = {dice.Pick({1, 2, 5, 128}), dice.Pick({1, 2, 5, 128})};
  const Json sides = {block.outputs, block.inputs};
  Json config = dice.Pick(Families());
  config.update({{"num_hidden_layers", 1},
                 {"hidden_size", dice.Pick({1, 4, 7, 32, 64})},
                 {"moe_intermediate_size", width},
                 {"num_experts", 1 + dice.Below(2)},
                 {"num_experts_per_tok", 1}});
  if (config["model_type"] == "gemma4_text") config["top_k_experts"] = 1;
  if (config["model_type"] != "expertd") config["intermediate_size"] = width;
  Json& quantization = config["quantization_config"];
  const std::string method = dice.Pick({"fp8", "fp8", "", "", "gptq", "awq"});
  if (method == "fp8") {
    quantization = {{"quant_method", method}, {"weight_block_size", sides}};
  } else if (!method.empty()) {
    quantization = {{"quant_method", method}, {"group_size", 16}};
  } else {
    quantization["config_groups"]["group_0"]["weights"]["block_structure"] = sides;
  }
  Config reader(Json::parse(config.dump()));  // Only a parsed count is unsigned.
  const std::string end(1, '\0');
  const Json tensors = Header(ReadArchitecture(reader).value(), method, block, dice).tensors;
  if (dice.OneIn(4)) config = {{"text_config", config}};
  const std::string data = {static_cast<char>(dice.Below(256)), '\x7F', '\x3C'};
  const char* adapter = dice.OneIn(4) ? R"({"target_modules": ["q_proj"]})" : "";
  if (!dice.OneIn(4)) {
    return absl::StrCat(config.dump(), end, end, tensors.dump(), end, end, adapter, end, data);
  }
  Json index;
  for (const auto& item : tensors.items()) index["weight_map"][item.key()] = kCheckpointFiles[3];
  return absl::StrCat(config.dump(), end, index.dump(), end, end, tensors.dump(), end, adapter, end,
                      data);
}

std::string EditJson(const std::string& text, Dice& dice) {
  static const Json values = Json::parse(R"([
    0, 1, 2, 3, 32, -1, 1024, 4096, 16384, 65536, 1048576, 2147483647, 2147483648, 1099511627776,
    9223372036854775807, -9223372036854775808, 18446744073709551615, 0.5, 1e30, -1e308, true, false,
    null, [], [1], [1, 1], {}, "", ".", "..", "BF16", "F32", "F8_E4M3", "F8_E8M0", "I8", "I32", "I64", "U8"])");
  Json root = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  // Writing a value takes a call for each level, and every level has a bracket.
  if (root.is_discarded() || std::ranges::count(text, '[') > 500) return text;
  Json* parent = nullptr;
  Json::iterator child;
  Json* node = &root;
  while (node->is_structured() && !node->empty() && (parent == nullptr || !dice.OneIn(5))) {
    child = std::next(node->begin(), dice.Below(node->size()));
    parent = std::exchange(node, &*child);
  }
  if (parent != nullptr && dice.OneIn(6)) {
    parent->erase(child);
  } else if (root.contains("model_type") && dice.OneIn(6)) {
    root.update(dice.Pick(Families()));
  } else {
    *node = dice.Pick(values);
  }
  return root.dump();
}

}  // namespace expertd
