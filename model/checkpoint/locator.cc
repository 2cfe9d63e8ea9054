#include "model/checkpoint/locator.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "model/checkpoint/formats/stored_format.h"
#include "model/checkpoint/tensor_names.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Calibrated ranges of activations go unused, since activations are scaled as they come.
constexpr std::array kActivationEndings = {"input_scale",      "input_scale_ub",
                                           "input_zero_point", "input_global_scale",
                                           "activation_scale", "qscale_act"};

// What stands for each expert in the names of its tensors. Pruning may leave gaps in the numbers,
// and transformers then takes the experts in order.
std::vector<std::string> ExpertLabels(const BlockTensors& tensors, int num_experts) {
  std::map<int, std::string> found;
  for (const auto& [name, tensor] : tensors) {
    const std::vector<std::string> parts = absl::StrSplit(name, absl::MaxSplits('.', 2));
    int number = 0;
    if (parts.size() == 3 && parts[0] == "experts" && absl::SimpleAtoi(parts[1], &number)) {
      found[number] = parts[1];
    }
  }
  std::vector<std::string> labels;
  if (std::ssize(found) == num_experts) {
    for (const auto& [number, label] : found) labels.push_back(label);
  } else {
    for (int expert = 0; expert < num_experts; ++expert) labels.push_back(absl::StrCat(expert));
  }
  return labels;
}

std::string PrefixOf(const Architecture& architecture, int layer, const BlockTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (tensor.ends_with(name)) return tensor.substr(0, tensor.size() - name.size());
  }
  return absl::StrCat("model.layers.", layer, ".", architecture.block);
}

class LayerLocator {
 public:
  LayerLocator(const Architecture& architecture, const Quantization& quantization,
               const TensorStore& store, int layer, const BlockTensors& tensors)
      : architecture_(architecture),
        quantization_(quantization),
        layer_(layer),
        block_{store, tensors, PrefixOf(architecture, layer, tensors), spec().num_experts,
               architecture.stacking == Stacking::kConcatenated},
        expert_labels_(ExpertLabels(tensors, spec().num_experts)) {}

  absl::StatusOr<StoredMatrices> Locate() {
    EXPERTD_RETURN_IF_ERROR(RefuseOtherFormats(block_.tensors));
    StoredMatrices matrices;
    for (const MatrixId id : MatricesOf(architecture_.OwnSpec(layer_), layer_)) {
      EXPERTD_ASSIGN_OR_RETURN(matrices[id], LocateOne(id));
    }
    EXPERTD_RETURN_IF_ERROR(CheckNoScaleIsLost(matrices));
    EXPERTD_RETURN_IF_ERROR(CheckExpertsShareAPrefix(matrices));
    for (const auto& [name, tensor] : block_.tensors) {
      if (block_.opened.contains(tensor) || IsIdle(name, tensor)) continue;
      return Invalid("the tensor ", tensor, " has no place in the ", architecture_.family,
                     " block that config.json describes, and will not be ignored");
    }
    return matrices;
  }

 private:
  const LayerSpec& spec() const { return architecture_.spec; }

  MatrixTensors TensorsOf(const TensorName& name, MatrixId id) {
    const bool stacked = IsPerExpert(id.role) && !absl::StrContains(name.pattern, "$0");
    return {block_, absl::StrReplaceAll(name.pattern, {{"$0", expert_labels_[id.expert]}}),
            stacked ? std::optional(id.expert) : std::nullopt};
  }

  // If the matrix is missing, the name that it would have had.
  TensorName NameOf(MatrixId id) {
    const std::vector<TensorName> names = NamesOf(id.role);
    for (const int expert : {id.expert, 0, spec().num_experts - 1}) {
      for (const TensorName& name : names) {
        if (TensorsOf(name, {layer_, id.role, expert}).Has(AllCodeSuffixes())) return name;
      }
    }
    return names.front();
  }

  MatrixShape WholeShapeOf(Role role, const TensorName& name) const {
    const MatrixShape shape = ShapeOf(spec(), role);
    return {shape.outputs * (name.fused ? 2 : 1), shape.inputs};
  }

  // Whether a stacked tensor is [E, inputs, outputs]. Tools differ on this, so its shape decides.
  // A square one follows the other stacked tensor, or else the family's published layout.
  bool IsTransposed(Role role) {
    if (block_.concatenated) return role == Role::kDown;
    for (const Role witness : {role, Role::kDown, Role::kUp}) {
      const MatrixId id = {layer_, witness, 0};
      const TensorName name = NameOf(id);
      const auto [outputs, inputs] = WholeShapeOf(witness, name);
      const MatrixTensors tensors = TensorsOf(name, id);
      if (outputs == inputs || !tensors.stacked()) continue;
      const absl::StatusOr<Slab> codes = tensors.Open(AllCodeSuffixes());
      if (codes.ok() && tensors.HasShape(*codes, {{inputs, outputs}})) return true;
      if (codes.ok() && tensors.HasShape(*codes, {{outputs, inputs}})) return false;
    }
    return architecture_.stacking != Stacking::kRows;
  }

  absl::StatusOr<StoredMatrix> LocateOne(MatrixId id) {
    const TensorName name = NameOf(id);
    const MatrixTensors tensors = TensorsOf(name, id);
    StoredMatrix matrix = {.shape = ShapeOf(spec(), id.role),
                           .whole = WholeShapeOf(id.role, name),
                           .is_vector = IsVector(id.role)};
    if (name.fused) {
      const bool interleaved =
          name.interleaved || (architecture_.stacking == Stacking::kInterleaved && !name.in_halves);
      const bool is_up =
          id.role == Role::kUp || id.role == Role::kUpBias || id.role == Role::kSharedUp;
      matrix.output_step = interleaved ? 2 : 1;
      if (is_up) matrix.first_output = interleaved ? 1 : matrix.shape.outputs;
    }
    matrix.transposed = matrix.is_vector || (tensors.stacked() && IsTransposed(id.role));
    EXPERTD_RETURN_IF_ERROR(DescribeMatrix(tensors, quantization_, matrix));
    return matrix;
  }

  // Where some matrices have scales, one without them has lost its own.
  static absl::Status CheckNoScaleIsLost(const StoredMatrices& matrices) {
    const auto is_scaled = [](const auto& entry) { return entry.second.scales.has_value(); };
    if (std::ranges::none_of(matrices, is_scaled)) return absl::OkStatus();
    for (const auto& [id, matrix] : matrices) {
      if (matrix.scales || matrix.is_vector || !matrix.stored.quantized()) continue;
      return Invalid("the tensor ", matrix.codes.name, "_scale is missing");
    }
    return absl::OkStatus();
  }

  // transformers stacks experts in the order of their whole names. With two prefixes, that is not
  // the order of their numbers.
  static absl::Status CheckExpertsShareAPrefix(const StoredMatrices& matrices) {
    const auto prefix = [](std::string_view name) { return name.substr(0, name.find("experts.")); };
    for (const auto& [id, matrix] : matrices) {
      const std::string& first = matrices.at({id.layer, id.role, 0}).codes.name;
      if (prefix(matrix.codes.name) == prefix(first)) continue;
      return Invalid(first, " and ", matrix.codes.name,
                     " must begin alike, or the order of the experts is in doubt");
    }
    return absl::OkStatus();
  }

  // Whether the model's own code has no use for the tensor either.
  bool IsIdle(const std::string& name, const std::string& tensor) const {
    const auto ends_with = [&](const char* ending) { return name.ends_with(ending); };
    if (std::ranges::any_of(kActivationEndings, ends_with)) return true;
    for (const Role role : architecture_.idle_roles) {
      for (const TensorName& idle : NamesOf(role)) {
        if (name.starts_with(idle.pattern)) return true;
      }
    }
    return block_.store.IsEmpty(tensor);  // As those of a shared expert whose width is 0.
  }

  const Architecture& architecture_;
  const Quantization& quantization_;
  int layer_;
  MatrixTensors::Block block_;
  std::vector<std::string> expert_labels_;
};

}  // namespace

absl::StatusOr<StoredMatrices> LocateMatrices(const Architecture& architecture,
                                              const Quantization& quantization,
                                              const TensorStore& store,
                                              const std::map<int, BlockTensors>& blocks) {
  StoredMatrices all;
  for (const auto& [layer, tensors] : blocks) {
    LayerLocator locator(architecture, quantization, store, layer, tensors);
    EXPERTD_ASSIGN_OR_RETURN(StoredMatrices matrices, locator.Locate());
    all.merge(matrices);
  }
  return all;
}

}  // namespace expertd
