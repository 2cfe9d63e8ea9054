#include "model/checkpoint/quantization.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/status.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

absl::Status CheckName(Config& config, const char* key, const std::set<std::string>& served) {
  static const std::map<std::string, std::string> kinds = {{"awq", " (INT4)"},
                                                           {"gptq", " (INT4)"},
                                                           {"pack-quantized", " (INT4)"},
                                                           {"nvfp4-pack-quantized", " (NVFP4)"}};
  const std::string name = config.Get(key, "");
  if (!config.Has(key) || served.contains(name)) return config.status();
  return Invalid("the ", key, " '", name, "'", kinds.contains(name) ? kinds.at(name) : "",
                 " is not supported; it must be one of ", absl::StrJoin(served, ", "));
}

absl::Status ReadBlock(Config config, const char* key, std::optional<MatrixShape>& block) {
  if (!config.Has(key)) return absl::OkStatus();
  const auto sides = config.Get(key, std::vector<int>());
  if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > 1 << 20 ||
      (block && *block != MatrixShape{sides[0], sides[1]})) {
    config.Refuse(key, "two sizes, the same for all weights");
  } else {
    block = {sides[0], sides[1]};
  }
  return config.status();
}

}  // namespace

absl::StatusOr<std::optional<MatrixShape>> ReadQuantization(Config config) {
  EXPERTD_RETURN_IF_ERROR(CheckName(
      config, "quant_method", {"fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt"}));
  EXPERTD_RETURN_IF_ERROR(CheckName(
      config, "format",
      {"dense", "float-quantized", "naive-quantized", "mixed-precision", "mxfp4-pack-quantized"}));
  EXPERTD_RETURN_IF_ERROR(CheckName(config, "quant_algo", {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}));
  config.Expect("transform_config", Json::object());  // Rotations of the activations.

  std::optional<MatrixShape> block;
  EXPERTD_RETURN_IF_ERROR(ReadBlock(config, "weight_block_size", block));
  for (const Json& group : config.Get("config_groups", Json::object())) {
    const Config weights(Config(group).Get("weights", Json::object()));
    EXPERTD_RETURN_IF_ERROR(ReadBlock(weights, "block_structure", block));
  }
  EXPERTD_RETURN_IF_ERROR(config.status());
  return block;
}

}  // namespace expertd
