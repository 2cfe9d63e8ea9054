#include "server/rpc/inference_models.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/ranges.h"
#include "base/status.h"

namespace expertd {
namespace {

using Contents = inference::InferTensorContents;

constexpr const char* kModelPrefix = "layer_";

constexpr auto kDatatypes = std::to_array<Datatype>({
    {"BF16", DType::kBF16},
    {"FP16", DType::kF16},
    {"FP32", DType::kF32, Contents::kFp32ContentsFieldNumber},
    {"INT32", DType::kI32, Contents::kIntContentsFieldNumber},
    {"INT64", DType::kI64, Contents::kInt64ContentsFieldNumber},
    {"FP8_E4M3", DType::kF8E4M3},  // The protocol has no name for it.
});

}  // namespace

absl::StatusOr<int> LayerOfModel(const std::string& name, const std::string& version,
                                 const ServedModel& held) {
  const std::vector<int>& layers = held.layers;
  int layer = 0;
  if (!absl::SimpleAtoi(absl::StripPrefix(name, kModelPrefix), &layer) ||
      name != absl::StrCat(kModelPrefix, layer) || !std::ranges::binary_search(layers, layer)) {
    return absl::NotFoundError(absl::StrCat("the model ", Quoted(name),
                                            " is not held here; the models are ", kModelPrefix,
                                            "N for N in ", RangesText(layers)));
  }
  if (version.empty() || version == kModelVersion) return layer;
  return absl::NotFoundError(absl::StrCat("the model ", name, " has no version ", Quoted(version),
                                          "; its only version is ", kModelVersion));
}

inference::ModelMetadataResponse MetadataOfModel(const std::string& name, const ServedModel& held) {
  inference::ModelMetadataResponse metadata;
  metadata.set_name(name);
  metadata.add_versions(std::string(kModelVersion));
  metadata.set_platform("expertd");
  const auto describe = [&](auto* tensor, const char* tensor_name, DType dtype) {
    tensor->set_name(tensor_name);
    tensor->set_datatype(DatatypeOf(dtype).name);
    tensor->add_shape(-1);
    tensor->add_shape(held.spec.hidden_size);
  };
  const DType dtype = held.spec.compute_type;
  describe(metadata.add_inputs(), "hidden_states", dtype);
  if (held.spec.router.separate_input) describe(metadata.add_inputs(), "router_input", dtype);
  describe(metadata.add_outputs(), "output", DefaultOutputType(dtype, !held.holds_every_expert()));
  return metadata;
}

inference::ModelConfigResponse ConfigOfModel(const std::string& name, const ServedModel& held) {
  inference::ModelConfigResponse response;
  response.mutable_config()->set_name(name);
  // The protocol's batch dimension counts tokens, and only the size of a message limits them. The
  // room of one token is left for the message's header.
  const std::int64_t token_bytes = held.spec.hidden_size * SizeOf(DType::kF32);
  response.mutable_config()->set_max_batch_size(
      static_cast<int>(held.max_message_bytes / token_bytes - 1));
  return response;
}

absl::StatusOr<Datatype> DatatypeNamed(const std::string& name) {
  const auto* found = std::ranges::find(kDatatypes, name, &Datatype::name);
  if (found != kDatatypes.end()) return *found;
  const auto append_name = [](std::string* out, const Datatype& type) { out->append(type.name); };
  return Invalid("the datatype ", Quoted(name), " is not one of ",
                 absl::StrJoin(kDatatypes, ", ", append_name));
}

Datatype DatatypeOf(DType dtype) { return *std::ranges::find(kDatatypes, dtype, &Datatype::dtype); }

std::string Quoted(const std::string& word) {
  constexpr std::size_t kMostShown = 64;
  return absl::StrCat("\"", absl::CEscape(word.substr(0, kMostShown)),
                      word.size() > kMostShown ? "...\"" : "\"");
}

}  // namespace expertd
