// expertd._checkpoint: the server's own reading of a checkpoint. It is a module apart, so that only
// from_pretrained loads it and its libraries.
#include "model/checkpoint/checkpoint.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include <stdexcept>
#include <utility>

#include "base/status.h"
#include "model/fingerprint.h"

namespace expertd {
namespace {

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::invalid_argument(OneLine(result.status().message()));
  return *std::move(result);
}

std::pair<std::string, std::set<std::string>> Identify(const std::string& folder) {
  const nanobind::gil_scoped_release release;
  Model model = ValueOrRaise(OpenCheckpoint(folder));
  return {ValueOrRaise(Fingerprint(*model.weights)), std::move(model.tensor_names)};
}

}  // namespace
}  // namespace expertd

NB_MODULE(_checkpoint, module) {
  module.attr("STRIPPED_KEY") = expertd::kStrippedKey;
  module.def("identify", &expertd::Identify);
}
