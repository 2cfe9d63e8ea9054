#include "model/checkpoint/locator.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

#include "base/status.h"
#include "model/checkpoint/tensor_names.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// What follows a matrix's name in the names of its codes and of its scales.
constexpr std::array kCodeSuffixes = {"", "_blocks", "_packed"};
constexpr std::array kScaleSuffixes = {"_scale_inv", "_scale", "_scales", "_weight_scale"};

class LayerLocator {
 public:
  LayerLocator(const Architecture& architecture, std::optional<MatrixShape> fp8_block,
               TensorStore& store, int layer)
      : architecture_(architecture), fp8_block_(fp8_block), store_(store), layer_(layer) {
    // A multimodal model nests its text model. A state dict from transformers renames some blocks.
    const auto try_block = [&](const char* root, const std::string& block) {
      layer_name_ = absl::StrCat(root, "layers.", layer, ".");
      block_name_ = layer_name_ + block;
      return NameInUse(Role::kRouter).has_value();
    };
    for (const char* root :
         {"model.", "model.language_model.", "language_model.model.", "backbone."}) {
      if (try_block(root, architecture.block) || try_block(root, "mlp.")) return;
    }
    try_block("model.", architecture.block);
  }

  absl::StatusOr<StoredMatrices> Locate() {
    EXPERTD_RETURN_IF_ERROR(RefuseOtherFormats());
    // Tools differ on the orientation of some families. The gate and down matrices cannot both be
    // square, so their shapes allow only one.
    const bool published = architecture_.stacking != Stacking::kRows;
    absl::StatusOr<StoredMatrices> matrices = LocateAll(published);
    if (matrices.ok()) return matrices;
    absl::StatusOr<StoredMatrices> other = LocateAll(!published);
    return other.ok() ? other : matrices;
  }

  std::vector<std::string> TensorsOfBlock() const {
    // With no name of its own, the block shares the layer's with attention.
    const bool named = block_name_ != layer_name_;
    std::vector<std::string> names;
    for (const std::string& prefix :
         {layer_name_ + "shared_mlp.", block_name_ + (named ? "" : "experts."),
          layer_name_ + "router."}) {
      std::ranges::move(store_.NamesStartingWith(prefix), std::back_inserter(names));
    }
    return names;
  }

 private:
  const LayerSpec& spec() const { return architecture_.spec; }

  std::string FullName(const TensorName& name, int expert) const {
    return (name.beside_block ? layer_name_ : block_name_) +
           absl::StrReplaceAll(name.pattern, {{"$0", absl::StrCat(expert)}});
  }

  // Empty if there is none.
  std::string FirstPresent(const std::string& name, std::span<const char* const> suffixes) const {
    for (const char* suffix : suffixes) {
      if (store_.Has(name + suffix)) return name + suffix;
    }
    return "";
  }

  std::optional<TensorName> NameInUse(Role role) const {
    for (const TensorName& name : NamesOf(role)) {
      for (const int expert : {0, spec().num_experts - 1}) {
        if (!FirstPresent(FullName(name, expert), kCodeSuffixes).empty()) return name;
      }
    }
    return std::nullopt;
  }

  // config.json does not always declare them.
  absl::Status RefuseOtherFormats() const {
    for (const std::string& name : TensorsOfBlock()) {
      for (const auto& [suffix, format] :
           {std::pair(".qweight", "INT4"), std::pair(".weight_shape", "INT4"),
            std::pair("_scale_2", "NVFP4"), std::pair("_global_scale", "NVFP4")}) {
        if (!name.ends_with(suffix)) continue;
        return Invalid(name, " belongs to ", format,
                       ", which is not supported: weights must be BF16, F16, F32, FP8 or MXFP4");
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<StoredMatrices> LocateAll(bool transposed) {
    StoredMatrices matrices;
    std::map<Role, TensorName> names;
    used_.clear();
    for (const MatrixId id : MatricesOf(spec(), layer_)) {
      if (!names.contains(id.role)) {
        names.emplace(id.role, NameInUse(id.role).value_or(NamesOf(id.role).front()));
      }
      EXPERTD_ASSIGN_OR_RETURN(matrices[id], LocateOne(id, names.at(id.role), transposed));
    }
    // A bias, a scale or a shared expert would change the result. A static scale for activations
    // would not: they are scaled as they come.
    for (const std::string& name : TensorsOfBlock()) {
      if (used_.contains(name) || name.ends_with("input_scale") ||
          name.ends_with("activation_scale"))
        continue;
      return Invalid("the tensor ", name, " has no place in the ", architecture_.family,
                     " block that config.json describes, and will not be ignored");
    }
    return matrices;
  }

  absl::StatusOr<StoredMatrix> LocateOne(MatrixId id, const TensorName& name, bool transposed) {
    const bool stacked =
        IsPerExpert(id.role) && std::string_view(name.pattern).find("$0") == std::string::npos;
    StoredMatrix matrix = {.shape = ShapeOf(spec(), id.role)};
    matrix.whole = {matrix.shape.outputs * (name.fused ? 2 : 1), matrix.shape.inputs};
    if (name.fused) {
      const bool up =
          id.role == Role::kUp || id.role == Role::kUpBias || id.role == Role::kSharedUp;
      matrix.output_step = architecture_.stacking == Stacking::kInterleaved ? 2 : 1;
      matrix.first_output = !up ? 0 : matrix.output_step == 2 ? 1 : matrix.shape.outputs;
    }

    const std::string base = FullName(name, id.expert);
    const std::string codes = FirstPresent(base, kCodeSuffixes);
    EXPERTD_ASSIGN_OR_RETURN(matrix.codes,
                             OpenSlab(codes.empty() ? base : codes, stacked, id.expert));
    const DType dtype = matrix.codes.dtype();
    if (!IsFloat(dtype) &&
        !(IsLarge(id.role) && (dtype == DType::kF8E4M3 || dtype == DType::kU8))) {
      return Invalid(codes, ": expected BF16, F16 or F32",
                     IsLarge(id.role) ? ", F8_E4M3, or U8 with MXFP4" : "", ", got ",
                     DTypeText(dtype));
    }
    matrix.transposed = IsVector(id.role) || (transposed && stacked && dtype != DType::kU8);
    EXPERTD_RETURN_IF_ERROR(CheckShape(matrix.codes, stacked, ShapesOfCodes(matrix, id.role)));
    if (IsFloat(dtype)) return matrix;

    const std::string scales = FirstPresent(base, kScaleSuffixes);
    EXPERTD_ASSIGN_OR_RETURN(
        Slab slab, OpenSlab(scales.empty() ? base + "_scale" : scales, stacked, id.expert));
    EXPERTD_ASSIGN_OR_RETURN(matrix.block, BlockOf(matrix, slab, stacked));
    matrix.scales = std::move(slab);
    return matrix;
  }

  static std::vector<Shape> ShapesOfCodes(const StoredMatrix& matrix, Role role) {
    const auto [outputs, inputs] = matrix.whole;
    if (IsVector(role)) return {{outputs}};
    if (matrix.transposed) return {{inputs, outputs}};
    if (matrix.codes.dtype() != DType::kU8) return {{outputs, inputs}};
    const int groups = CeilDiv(inputs, InfoOf(Format::kMxfp4).weights.block.inputs);
    return {{outputs, groups * InfoOf(Format::kMxfp4).weights.block.inputs / 2},
            {outputs, groups, InfoOf(Format::kMxfp4).weights.block.inputs / 2}};
  }

  absl::StatusOr<MatrixShape> BlockOf(const StoredMatrix& matrix, const Slab& scales,
                                      bool stacked) const {
    const MatrixShape whole = matrix.whole;
    const bool mxfp4 = matrix.codes.dtype() == DType::kU8;
    const bool powers = scales.dtype() == DType::kU8 || scales.dtype() == DType::kF8E8M0;
    if (!powers && (mxfp4 || !IsFloat(scales.dtype()))) {
      return Invalid(scales.name, ": expected ", mxfp4 ? "" : "F32, BF16, F16, ",
                     "F8_E8M0 or U8, got ", DTypeText(scales.dtype()));
    }
    if (mxfp4 && whole.inputs % InfoOf(Format::kMxfp4).weights.block.inputs != 0) {
      return Invalid(matrix.codes.name, ": MXFP4 needs a multiple of 32 inputs, got ",
                     whole.inputs);
    }
    if (!mxfp4 && CheckShape(scales, stacked, {{}, {1}, {1, 1}}).ok()) return whole;
    const std::vector<Shape> channels = {{whole.outputs}, {whole.outputs, 1}, {1, whole.outputs}};
    if (!mxfp4 && CheckShape(scales, stacked, channels).ok()) return MatrixShape{1, whole.inputs};
    if (!mxfp4 && !fp8_block_) {
      return Invalid(scales.name, " has the shape ", ShapeText(scales.tensor.entry.shape),
                     ", and quantization_config has no weight_block_size to explain it");
    }
    MatrixShape block =
        mxfp4 ? MatrixShape{1, InfoOf(Format::kMxfp4).weights.block.inputs} : *fp8_block_;
    if (matrix.transposed) std::swap(block.outputs, block.inputs);
    const MatrixShape grid = GridOf(whole, block);
    const Shape shape =
        matrix.transposed ? Shape{grid.inputs, grid.outputs} : Shape{grid.outputs, grid.inputs};
    EXPERTD_RETURN_IF_ERROR(CheckShape(scales, stacked, {shape}));
    return block;
  }

  absl::StatusOr<Slab> OpenSlab(const std::string& name, bool stacked, int expert) {
    EXPERTD_ASSIGN_OR_RETURN(TensorStore::Tensor tensor, store_.Find(name));
    used_.insert(name);
    const std::int64_t bytes = tensor.entry.bytes / (stacked ? spec().num_experts : 1);
    return Slab{name, std::move(tensor), stacked ? expert * bytes : 0, bytes};
  }

  absl::Status CheckShape(const Slab& slab, bool stacked, std::vector<Shape> allowed) const {
    for (Shape& shape : allowed) {
      if (stacked) shape.insert(shape.begin(), spec().num_experts);
      if (shape == slab.tensor.entry.shape) return absl::OkStatus();
    }
    return Invalid(slab.name, ": config.json implies the shape ", ShapeText(allowed.front()),
                   ", got ", ShapeText(slab.tensor.entry.shape));
  }

  const Architecture& architecture_;
  std::optional<MatrixShape> fp8_block_;
  TensorStore& store_;
  int layer_;
  std::string layer_name_;
  std::string block_name_;
  std::set<std::string> used_;
};

}  // namespace

absl::StatusOr<StoredMatrices> LocateMatrices(const Architecture& architecture,
                                              std::optional<MatrixShape> fp8_block,
                                              TensorStore& store) {
  StoredMatrices all;
  for (const int layer : architecture.layers) {
    EXPERTD_ASSIGN_OR_RETURN(StoredMatrices matrices,
                             LayerLocator(architecture, fp8_block, store, layer).Locate());
    all.merge(matrices);
  }
  return all;
}

std::set<std::string> TensorsOfBlocks(const Architecture& architecture, TensorStore& store) {
  std::set<std::string> names;
  for (const int layer : architecture.layers) {
    std::ranges::move(LayerLocator(architecture, std::nullopt, store, layer).TensorsOfBlock(),
                      std::inserter(names, names.end()));
  }
  return names;
}

}  // namespace expertd
