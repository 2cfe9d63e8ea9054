#include "model/checkpoint/checkpoint.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "model/checkpoint/adapter.h"
#include "model/checkpoint/checkpoint_weights.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/locator.h"
#include "model/checkpoint/options.h"
#include "model/checkpoint/quantization.h"
#include "model/stripped.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

void DeduceTypes(const StoredMatrices& matrices, LayerSpec& spec) {
  const auto all_are = [&](DType dtype, const auto& counts) {
    return std::ranges::all_of(matrices, [&](const auto& entry) {
      return !counts(entry.first.role) || entry.second.codes.dtype() == dtype;
    });
  };
  const auto is_router = [](Role role) { return role == Role::kRouter; };
  spec.compute_type = all_are(DType::kF16, IsLarge) ? DType::kF16 : DType::kBF16;
  spec.router_type = all_are(spec.compute_type, is_router) ? spec.compute_type : DType::kF32;
}

absl::StatusOr<Json> ReadConfigFile(const std::filesystem::path& directory) {
  std::error_code ignored;
  const std::filesystem::path path = directory / "config.json";
  const auto holds = [&](const char* extension) {
    return std::ranges::any_of(
        std::filesystem::directory_iterator(directory, ignored),
        [&](const auto& entry) { return entry.path().extension() == extension; });
  };
  if (directory.extension() == ".gguf" || (holds(".gguf") && !holds(".safetensors"))) {
    return Invalid(directory.string(), ": GGUF is not supported; use the model's safetensors");
  }
  absl::StatusOr<Json> json = ReadJsonObject(path);
  if (json.ok() || std::filesystem::exists(path, ignored)) return json;
  if (std::filesystem::exists(directory / kAdapterConfig, ignored)) {
    return Invalid(directory.string(), " holds an adapter and no model; ", kAdapterAdvice);
  }
  return Invalid(json.status().message(),
                 "; a model is a local folder with config.json in it, "
                 "such as `hf download --quiet NAME` prints");
}

// ModelOpt and GPTQModel may declare their quantisation only in a file of their own. It cannot
// matter that one is damaged, unless a tensor needs it, and then that tensor is refused.
Json QuantizationConfigOf(const std::filesystem::path& directory, Config& whole, Config& text) {
  std::error_code ignored;
  const auto read = [&](const char* name) {
    return ReadJsonObject(directory / name).value_or(Json::object());
  };
  Json fallback = Json::object();
  if (std::filesystem::exists(directory / "hf_quant_config.json", ignored)) {
    const Json own = Config(read("hf_quant_config.json")).Get("quantization", Json::object());
    fallback = {{"quant_method", "modelopt"}, {"quant_algo", Config(own).Get("quant_algo", "")}};
  } else if (std::filesystem::exists(directory / "quantize_config.json", ignored)) {
    fallback = read("quantize_config.json");
    fallback.emplace("quant_method", "gptq");
  }
  return whole.Get("quantization_config", text.Get("quantization_config", fallback));
}

absl::StatusOr<Architecture> ReadPrunedArchitecture(Config& text, const Config& quantization) {
  EXPERTD_ASSIGN_OR_RETURN(Architecture architecture, ReadArchitecture(text));
  EXPERTD_RETURN_IF_ERROR(ReadExpertPruning(quantization, architecture));
  return architecture;
}

std::set<std::string> NamesIn(const std::map<int, BlockTensors>& blocks) {
  std::set<std::string> names;
  for (const auto& [layer, tensors] : blocks) {
    for (const auto& [name, tensor] : tensors) names.insert(tensor);
  }
  return names;
}

// Those of `names` that share a module with an expert's matrix, as its scales do.
std::set<std::string> RoutedTensors(const StoredMatrices& matrices, std::set<std::string> names) {
  const auto module_of = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  std::set<std::string> modules;
  for (const auto& [id, matrix] : matrices) {
    if (IsPerExpert(id.role)) modules.insert(module_of(matrix.codes.name));
  }
  std::erase_if(names, [&](const std::string& name) { return !modules.contains(module_of(name)); });
  return names;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ReadOptionList(const std::filesystem::path& directory) {
  EXPERTD_ASSIGN_OR_RETURN(Json json, ReadConfigFile(directory));
  json.erase(kStrippedKey);
  Config whole(json);
  Config text(TextConfigOf(json));
  const Config quantization_config(QuantizationConfigOf(directory, whole, text));
  const auto architecture = ReadPrunedArchitecture(text, quantization_config);
  EXPERTD_RETURN_IF_ERROR(About((directory / "config.json").string(), architecture.status()));
  return OptionList(architecture->spec, architecture->layers, architecture->overrides);
}

absl::StatusOr<Quantization> ReadQuantizationOf(const std::filesystem::path& directory) {
  EXPERTD_ASSIGN_OR_RETURN(const Json json, ReadConfigFile(directory));
  Config whole(json);
  Config text(TextConfigOf(json));
  return ReadQuantization(Config(QuantizationConfigOf(directory, whole, text)));
}

absl::StatusOr<Model> OpenCheckpoint(const std::filesystem::path& directory) {
  EXPERTD_ASSIGN_OR_RETURN(const Json json, ReadConfigFile(directory));
  Config whole(json);
  if (whole.Has(kStrippedKey)) {
    return Invalid(directory.string(),
                   " is a stripped checkpoint, which is for callers and has no ",
                   "experts; use the whole one that it was made from");
  }
  whole.Get("text_config", Json::object());  // Refuses one that is no object.
  if (whole.Has("configuration_files")) {
    whole.Refuse("configuration_files", "left out, with the config that it picks as config.json");
  }
  Config text(TextConfigOf(json));
  const Config quantization_config(QuantizationConfigOf(directory, whole, text));
  const auto quantization = ReadQuantization(quantization_config);
  absl::StatusOr<Architecture> architecture = ReadPrunedArchitecture(text, quantization_config);
  for (const absl::Status& status : {whole.status(), architecture.status(),
                                     About("quantization_config", quantization.status())}) {
    EXPERTD_RETURN_IF_ERROR(About((directory / "config.json").string(), status));
  }
  EXPERTD_RETURN_IF_ERROR(CheckAdapter(directory, *architecture));

  const auto store = std::make_shared<TensorStore>();
  EXPERTD_ASSIGN_OR_RETURN(*store, TensorStore::Open(directory));
  EXPERTD_ASSIGN_OR_RETURN(const auto blocks, FindBlocks(*architecture, *store));
  EXPERTD_ASSIGN_OR_RETURN(StoredMatrices matrices,
                           LocateMatrices(*architecture, *quantization, *store, blocks));
  DeduceTypes(matrices, architecture->spec);
  std::set<std::string> names = NamesIn(blocks);
  std::set<std::string> routed_names = RoutedTensors(matrices, names);
  return Model{
      .family = architecture->family,
      .weights = std::make_unique<CheckpointWeights>(*architecture, store, std::move(matrices)),
      .tensor_names = std::move(names),
      .routed_tensor_names = std::move(routed_names),
      .check_unchanged = [store] { return store->CheckUnchanged(); }};
}

}  // namespace expertd
