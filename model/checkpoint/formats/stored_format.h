// How a weight format lies in a checkpoint. Each has a file in this folder, and a row in
// StoredFormats().
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/checkpoint/block_tensors.h"
#include "model/checkpoint/quantization.h"
#include "model/checkpoint/stored_matrix.h"

namespace expertd {

// What follows a matrix's name in the names of its tensors. One that begins with a dot takes the
// place of the name's ".weight".
using Suffixes = std::vector<const char*>;

// The tensors that are named after one matrix: its codes, its scales and so on.
class MatrixTensors {
 public:
  // What the matrices of one block share.
  struct Block {
    const TensorStore& store;
    const BlockTensors& tensors;
    std::string prefix;  // Of the checkpoint's names, for those of missing tensors.
    int num_experts = 0;
    bool concatenated = false;     // Whether stacked experts have no dimension of their own.
    std::set<std::string> opened;  // By the checkpoint's names.
  };

  // `name` is the matrix's within the block. With a `stacked_expert`, the tensors hold all the
  // experts along their first dimension, and the matrix is that expert's.
  MatrixTensors(Block& block, std::string name, std::optional<int> stacked_expert)
      : block_(block), name_(std::move(name)), stacked_expert_(stacked_expert) {}

  bool stacked() const { return stacked_expert_.has_value(); }

  // Whether a tensor with any of the suffixes is present.
  bool Has(const Suffixes& suffixes) const { return Find(suffixes) != nullptr; }

  // This matrix's part of the first that is present. A stacked matrix's tensor that holds a single
  // number is common to all the experts.
  absl::StatusOr<Slab> Open(const Suffixes& suffixes) const;

  // Counts such a tensor as opened, if there is one and it holds only zeros.
  absl::Status IgnoreIfAllZero(const Suffixes& suffixes) const;

  // Whether the slab has any of these shapes, which leave out the dimension of the experts.
  bool HasShape(const Slab& slab, const std::vector<Shape>& shapes) const;
  // Likewise, with an error that names the first.
  absl::Status CheckShape(const Slab& slab, const std::vector<Shape>& shapes) const;

 private:
  std::string NameWith(const std::string& suffix) const;
  const std::string* Find(const Suffixes& suffixes) const;
  Shape WithExperts(Shape shape) const;

  Block& block_;
  std::string name_;
  std::optional<int> stacked_expert_;
};

struct StoredFormat {
  const char* description;  // For errors.
  // A matrix is in this format if the tensor of its codes has one of these names and dtypes.
  Suffixes code_suffixes;
  std::vector<DType> code_dtypes;
  // If not empty, it must also have one of these. The first row that fits is taken.
  Suffixes telltale_suffixes;
  // The values of quant_method under which such tensors mean what `describe` takes them to mean.
  // Empty for any.
  std::vector<std::string> methods;
  // Given the matrix's shapes, its codes and its orientation, checks the codes' shape and fills in
  // its encoding and scales.
  absl::Status (*describe)(const MatrixTensors& tensors, const Quantization& quantization,
                           StoredMatrix& matrix);
};

// Those of every format.
const Suffixes& AllCodeSuffixes();

// Given a matrix's shapes and orientation, finds its format and fills in the rest.
absl::Status DescribeMatrix(const MatrixTensors& tensors, const Quantization& quantization,
                            StoredMatrix& matrix);

// Refuses by name a block that holds a tensor of a format that is not served.
absl::Status RefuseOtherFormats(const BlockTensors& tensors);

}  // namespace expertd
