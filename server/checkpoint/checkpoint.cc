#include "server/checkpoint/checkpoint.h"

#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "server/checkpoint/config.h"
#include "server/checkpoint/families.h"
#include "server/checkpoint/tensor_store.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Where one matrix lies.
struct Location {
  std::string name;
  TensorStore::Tensor tensor;
  std::int64_t first = 0;  // In elements.

  DType dtype() const { return tensor.entry.dtype; }
};

using Locations = std::map<MatrixId, Location>;

class CheckpointWeights final : public WeightSource {
 public:
  CheckpointWeights(const Architecture& architecture, std::unique_ptr<TensorStore> store,
                    Locations locations)
      : WeightSource(architecture.spec, architecture.layers),
        store_(std::move(store)),
        locations_(std::move(locations)) {}

 private:
  DType StoredType(MatrixId id) const override { return locations_.at(id).dtype(); }

  absl::Status ReadStored(MatrixId id, std::int64_t first,
                          std::span<std::byte> out) const override {
    const Location& at = locations_.at(id);
    return at.tensor.file->Read(at.tensor.entry, (at.first + first) * SizeOf(at.dtype()), out);
  }

  std::unique_ptr<TensorStore> store_;
  Locations locations_;
};

std::string BlockPrefix(const TensorNames& names, int layer) {
  return absl::StrCat("model.layers.", layer, ".", names.block);
}

std::string_view PatternOf(const TensorNames& names, Role role) {
  if (role == Role::kRouter) return names.router;
  if (role == Role::kDown) return names.down;
  return role == Role::kGate ? names.gate : names.up;
}

std::string TensorName(const TensorNames& names, MatrixId id) {
  return BlockPrefix(names, id.layer) + absl::StrReplaceAll(std::string(PatternOf(names, id.role)),
                                                            {{"$0", absl::StrCat(id.expert)}});
}

// With none in evidence it gives the published one, so that errors use the names users know.
const TensorNames& NamingInUse(const Architecture& architecture, const TensorStore& store,
                               int layer) {
  for (const TensorNames& names : architecture.namings) {
    if (!store.NamesStartingWith(TensorName(names, {layer, Role::kGate})).empty()) return names;
  }
  return architecture.namings.front();
}

absl::StatusOr<Location> Locate(const LayerSpec& spec, const TensorNames& names, MatrixId id,
                                TensorStore& store) {
  Location location = {.name = TensorName(names, id)};
  EXPERTD_ASSIGN_OR_RETURN(location.tensor, store.Find(location.name));

  const MatrixShape matrix = ShapeOf(spec, id.role);
  Shape expected = {matrix.outputs, matrix.inputs};
  if (id.role != Role::kRouter && PatternOf(names, id.role).find("$0") == std::string_view::npos) {
    const bool fused = id.role != Role::kDown && std::string_view(names.gate) == names.up;
    const std::int64_t per_expert = fused ? 2 : 1;
    expected = {spec.num_experts, per_expert * matrix.outputs, matrix.inputs};
    location.first =
        (id.expert * per_expert + (fused && id.role == Role::kUp ? 1 : 0)) * matrix.elements();
  }
  const SafetensorsFile::Entry& entry = location.tensor.entry;
  if (entry.shape != expected) {
    return Invalid(location.name, ": config.json implies the shape ", ShapeText(expected), ", got ",
                   ShapeText(entry.shape));
  }
  if (!IsFloat(entry.dtype)) {
    return Invalid(location.name, ": expected BF16, F16 or F32, got ", DTypeText(entry.dtype));
  }
  return location;
}

absl::Status LocateLayer(const Architecture& architecture, int layer, TensorStore& store,
                         Locations& locations) {
  const TensorNames& names = NamingInUse(architecture, store, layer);
  std::set<std::string> used;
  for (const MatrixId id : MatricesOf(architecture.spec, layer)) {
    EXPERTD_ASSIGN_OR_RETURN(locations[id], Locate(architecture.spec, names, id, store));
    used.insert(locations[id].name);
  }
  // A bias, a scale or a shared expert would change the result.
  for (const std::string& name : store.NamesStartingWith(BlockPrefix(names, layer))) {
    if (!used.contains(name)) {
      return Invalid("the tensor ", name, " has no place in the ", architecture.family,
                     " block that config.json describes, and will not be ignored");
    }
  }
  return absl::OkStatus();
}

absl::Status DeduceTypes(const Locations& locations, LayerSpec& spec) {
  const int first_layer = locations.begin()->first.layer;
  const Location& first_expert = locations.at({first_layer, Role::kGate});
  const bool f16 = first_expert.dtype() == DType::kF16;
  spec.compute_type = f16 ? DType::kF16 : DType::kBF16;
  spec.router_type = spec.compute_type;
  for (const auto& [id, location] : locations) {
    if (id.role == Role::kRouter) {
      if (location.dtype() != spec.compute_type) spec.router_type = DType::kF32;
    } else if ((location.dtype() == DType::kF16) != f16) {
      return Invalid(location.name, " is ", DTypeText(location.dtype()), " but ", first_expert.name,
                     " is ", DTypeText(first_expert.dtype()), ": experts are all F16, or none is");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> OpenCheckpoint(const std::filesystem::path& directory) {
  const std::filesystem::path config_path = directory / "config.json";
  absl::StatusOr<nlohmann::json> json = ReadJsonObject(config_path);
  if (std::error_code ignored; !json.ok() && !std::filesystem::exists(config_path, ignored)) {
    return Invalid(json.status().message(),
                   "; a model is a local folder with config.json in it, "
                   "such as `hf download NAME` prints");
  }
  EXPERTD_RETURN_IF_ERROR(json.status());
  Config config(*std::move(json));
  absl::StatusOr<Architecture> architecture = ReadArchitecture(config);
  EXPERTD_RETURN_IF_ERROR(About(config_path.string(), architecture.status()));

  auto store = std::make_unique<TensorStore>();
  EXPERTD_ASSIGN_OR_RETURN(*store, TensorStore::Open(directory));
  Locations locations;
  for (const int layer : architecture->layers) {
    EXPERTD_RETURN_IF_ERROR(LocateLayer(*architecture, layer, *store, locations));
  }
  EXPERTD_RETURN_IF_ERROR(DeduceTypes(locations, architecture->spec));
  return Model{.family = architecture->family,
               .weights = std::make_unique<CheckpointWeights>(*architecture, std::move(store),
                                                              std::move(locations))};
}

}  // namespace expertd
