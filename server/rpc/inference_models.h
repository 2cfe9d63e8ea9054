// How the Open Inference Protocol names what a server holds: each layer is a model of one version.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "expertd/tensor.h"
#include "inference/inference.pb.h"
#include "server/call/served_model.h"

namespace expertd {

inline constexpr const char* kModelVersion = "1";

// The layer that a model's name stands for, if it is held. The version may be empty.
absl::StatusOr<int> LayerOfModel(const std::string& name, const std::string& version,
                                 const ServedModel& held);

// Only the tensors of the plainest request, since tools fill in every one that is listed.
inference::ModelMetadataResponse MetadataOfModel(const std::string& name, const ServedModel& held);

inference::ModelConfigResponse ConfigOfModel(const std::string& name, const ServedModel& held);

struct Datatype {
  const char* name;
  DType dtype;
  int typed_field = 0;  // Of InferTensorContents, if it has one for these values.
};

absl::StatusOr<Datatype> DatatypeNamed(const std::string& name);
// `dtype` must be one that the wire carries.
Datatype DatatypeOf(DType dtype);

// A caller's word, fit for an error message.
std::string Quoted(const std::string& word);

}  // namespace expertd
