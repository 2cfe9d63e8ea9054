#include "model/checkpoint/formats/stored_format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "model/checkpoint/formats/fp8.h"
#include "model/checkpoint/formats/mxfp4.h"
#include "model/checkpoint/formats/plain.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// The endings of names that give away a format that is not served.
constexpr auto kOtherFormats = std::to_array<std::pair<const char*, const char*>>({
    {".qweight", "INT4"},
    {".weight_shape", "INT4"},
    {"_scale_2", "NVFP4"},
    {"weight_global_scale", "NVFP4"},
    {".absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
});

}  // namespace

const std::vector<StoredFormat>& StoredFormats() {
  static const std::vector<StoredFormat> formats = {plain::Row(), fp8::Row(), mxfp4::Row()};
  return formats;
}

std::string StoredFormatsText() {
  const auto append = [](std::string* out, const StoredFormat& f) { out->append(f.description); };
  return absl::StrJoin(StoredFormats(), "; ", append);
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
