#include "model/checkpoint/formats/stored_format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "model/checkpoint/formats/fp8.h"
#include "model/checkpoint/formats/integers.h"
#include "model/checkpoint/formats/mxfp4.h"
#include "model/checkpoint/formats/nvfp4.h"
#include "model/checkpoint/formats/plain.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// The endings of names that give away a format that is not served.
constexpr auto kOtherFormats = std::to_array<std::pair<const char*, const char*>>({
    {".absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
});

const std::vector<StoredFormat>& StoredFormats() {
  static const std::vector<StoredFormat> formats = {
      plain::Row(),           fp8::Row(),   integers::BytesRow(), integers::PackedRow(),
      integers::QweightRow(), nvfp4::Row(), mxfp4::Row()};
  return formats;
}

std::string StoredFormatsText() {
  const auto append = [](std::string* out, const StoredFormat& f) { out->append(f.description); };
  return absl::StrJoin(StoredFormats(), "; ", append);
}

}  // namespace

const Suffixes& AllCodeSuffixes() {
  static const Suffixes all = [] {
    Suffixes suffixes;
    for (const StoredFormat& format : StoredFormats()) {
      suffixes.insert(suffixes.end(), format.code_suffixes.begin(), format.code_suffixes.end());
    }
    return suffixes;
  }();
  return all;
}

absl::Status DescribeMatrix(const MatrixTensors& tensors, const Quantization& quantization,
                            StoredMatrix& matrix) {
  EXPERTD_ASSIGN_OR_RETURN(matrix.codes, tensors.Open(AllCodeSuffixes()));
  const Slab& codes = matrix.codes;
  for (const StoredFormat& format : StoredFormats()) {
    if (!tensors.Has(format.code_suffixes)) continue;
    if (!std::ranges::contains(format.code_dtypes, codes.dtype())) continue;
    if (!format.telltale_suffixes.empty() && !tensors.Has(format.telltale_suffixes)) continue;
    const std::string& method = quantization.method;
    if (method.empty() || format.methods.empty() || std::ranges::contains(format.methods, method)) {
      return format.describe(tensors, quantization, matrix);
    }
    return Invalid(codes.name, ": ", DTypeText(codes.dtype()), " under the quant_method '", method,
                   "' is not supported; it must be one of ", absl::StrJoin(format.methods, ", "));
  }
  return Invalid(codes.name, ": the formats served are ", StoredFormatsText(), "; got ",
                 DTypeText(codes.dtype()));
}

absl::Status RefuseOtherFormats(const BlockTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    for (const auto& [ending, format] : kOtherFormats) {
      if (!name.ends_with(ending)) continue;
      return Invalid(tensor, " belongs to ", format,
                     ", which is not supported; the formats served are ", StoredFormatsText());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Slab> MatrixTensors::Open(const Suffixes& suffixes) const {
  const std::string* found = Find(suffixes);
  if (found == nullptr) {
    return Invalid("the tensor ", block_.prefix, NameWith(suffixes.front()), " is missing");
  }
  const std::string& name = *found;
  EXPERTD_ASSIGN_OR_RETURN(TensorStore::Tensor tensor, block_.store.Find(name));
  block_.opened.insert(name);
  const std::int64_t bytes = tensor.entry.bytes;
  if (!stacked_expert_ || bytes == SizeOf(tensor.entry.dtype)) {
    return Slab{name, std::move(tensor), 0, bytes};
  }
  const std::int64_t expert_bytes = bytes / block_.num_experts;
  return Slab{name, std::move(tensor), *stacked_expert_ * expert_bytes, expert_bytes};
}

absl::Status MatrixTensors::IgnoreIfAllZero(const Suffixes& suffixes) const {
  const std::string* name = Find(suffixes);
  if (name == nullptr) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const TensorStore::Tensor tensor, block_.store.Find(*name));
  const Slab whole = {*name, tensor, 0, tensor.entry.bytes};
  EXPERTD_ASSIGN_OR_RETURN(const bool all_zero, whole.IsAllZero());
  if (all_zero) block_.opened.insert(*name);
  return absl::OkStatus();
}

bool MatrixTensors::HasShape(const Slab& slab, const std::vector<Shape>& shapes) const {
  return std::ranges::any_of(
      shapes, [&](const Shape& shape) { return WithExperts(shape) == slab.tensor.entry.shape; });
}

absl::Status MatrixTensors::CheckShape(const Slab& slab, const std::vector<Shape>& shapes) const {
  if (HasShape(slab, shapes)) return absl::OkStatus();
  return Invalid(slab.name, ": config.json implies the shape ",
                 ShapeText(WithExperts(shapes.front())), ", got ",
                 ShapeText(slab.tensor.entry.shape));
}

std::string MatrixTensors::NameWith(const std::string& suffix) const {
  if (!suffix.starts_with('.')) return name_ + suffix;
  return absl::StrCat(absl::StripSuffix(name_, ".weight"), suffix);
}

const std::string* MatrixTensors::Find(const Suffixes& suffixes) const {
  for (const char* suffix : suffixes) {
    const auto found = block_.tensors.find(NameWith(suffix));
    if (found != block_.tensors.end()) return &found->second;
  }
  return nullptr;
}

Shape MatrixTensors::WithExperts(Shape shape) const {
  if (!stacked()) return shape;
  if (!block_.concatenated || shape.empty()) shape.insert(shape.begin(), 1);
  shape.front() *= block_.num_experts;
  return shape;
}

}  // namespace expertd
