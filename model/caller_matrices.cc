#include "model/caller_matrices.h"

#include <utility>

#include "base/status.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/checkpoint_weights.h"
#include "model/checkpoint/formats/stored_format.h"

namespace expertd {
namespace {

// A matrix is read as this one of a layer that has its shape.
constexpr MatrixId kOnlyMatrix = {.role = Role::kUp};

}  // namespace

absl::Status CallerMatrix::Read(std::span<float> values) const {
  if (std::ssize(values) != ShapeOf(source->spec(), kOnlyMatrix.role).elements()) {
    return Invalid("the buffer does not have the matrix's size");
  }
  return source->Read(kOnlyMatrix, DType::kF32, std::as_writable_bytes(values));
}

CallerMatrices::CallerMatrices(Quantization quantization, TensorStore store)
    : quantization_(std::move(quantization)),
      store_(std::make_shared<TensorStore>(std::move(store))) {
  for (const auto& [name, shard] : store_->shard_of_tensor()) tensors_.emplace(name, name);
}

absl::StatusOr<CallerMatrices> CallerMatrices::Open(const std::filesystem::path& directory,
                                                    const std::string& file) {
  EXPERTD_ASSIGN_OR_RETURN(Quantization quantization, ReadQuantizationOf(directory));
  EXPERTD_ASSIGN_OR_RETURN(TensorStore store, TensorStore::Open(directory, file));
  return CallerMatrices(std::move(quantization), std::move(store));
}

absl::StatusOr<CallerMatrix> CallerMatrices::Find(const std::string& name,
                                                  MatrixShape shape) const {
  MatrixTensors::Block block = {*store_, tensors_};
  StoredMatrix matrix = {.shape = shape, .whole = shape};
  EXPERTD_RETURN_IF_ERROR(DescribeMatrix({block, name, std::nullopt}, quantization_, matrix));
  const Architecture layer = {.spec = {.hidden_size = shape.inputs, .expert_width = shape.outputs}};
  return CallerMatrix{std::move(block.opened),
                      std::make_shared<CheckpointWeights>(
                          layer, store_, StoredMatrices{{kOnlyMatrix, std::move(matrix)}})};
}

}  // namespace expertd
