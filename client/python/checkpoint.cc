// expertd._checkpoint: the server's own reading of a checkpoint. It is separate from _native, so
// that a program that only makes calls does not load it and its libraries.
#include "model/checkpoint/checkpoint.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <utility>

#include "base/status.h"
#include "model/caller_matrices.h"
#include "model/digest.h"
#include "model/stripped.h"

namespace expertd {
namespace {

void Raise(const absl::Status& status) {
  if (!status.ok()) throw std::invalid_argument(OneLine(status.message()));
}

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

// Fails if a handler raised, as Ctrl-C's does. The exception stays set.
absl::Status RunSignalHandlers() {
  const nanobind::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() == 0 ? absl::OkStatus() : absl::CancelledError();
}

// Runs `work` without the GIL. It calls RunSignalHandlers as it goes.
template <typename Work>
auto RunInterruptibly(const Work& work) {
  auto result = [&] {
    const nanobind::gil_scoped_release release;
    return work();
  }();
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  return ValueOrRaise(std::move(result));
}

std::pair<std::string, std::map<int, std::string>> IdentifyFolder(const std::string& folder) {
  Identity identity = RunInterruptibly(
      [&] { return Identify(*ValueOrRaise(OpenCheckpoint(folder)).weights, RunSignalHandlers); });
  return {std::move(identity.fingerprint), std::move(identity.digests)};
}

std::pair<std::set<std::string>, std::set<std::string>> NamesOfBlockTensors(
    const std::string& folder) {
  const nanobind::gil_scoped_release release;
  Model model = ValueOrRaise(OpenCheckpoint(folder));
  return {std::move(model.tensor_names), std::move(model.routed_tensor_names)};
}

std::map<std::string, std::string> HashKept(const std::string& folder,
                                            const std::set<std::string>& names) {
  return RunInterruptibly([&] { return HashKeptTensors(folder, names, RunSignalHandlers); });
}

std::vector<std::string> Options(const std::string& folder) {
  return ValueOrRaise(ReadOptionList(folder));
}

CallerMatrices OpenMatrices(const std::string& folder, const std::string& file) {
  return ValueOrRaise(CallerMatrices::Open(folder, file));
}

CallerMatrix FindMatrix(const CallerMatrices& matrices, const std::string& name, int outputs,
                        int inputs) {
  return ValueOrRaise(matrices.Find(name, {outputs, inputs}));
}

void ReadMatrix(const CallerMatrix& matrix,
                const nanobind::ndarray<float, nanobind::c_contig, nanobind::device::cpu>& values) {
  const nanobind::gil_scoped_release release;
  Raise(matrix.Read({values.data(), values.size()}));
}

}  // namespace
}  // namespace expertd

NB_MODULE(_checkpoint, module) {
  module.attr("STRIPPED_KEY") = expertd::kStrippedKey;
  module.attr("STRIPPED_VERSION") = expertd::kStrippedVersion;
  module.attr("STRIPPED_MANIFEST") = expertd::kStrippedManifest;
  module.attr("STRIPPED_WEIGHTS") = expertd::kStrippedWeights;
  module.def("identify", &expertd::IdentifyFolder);
  module.def("block_tensors", &expertd::NamesOfBlockTensors);
  module.def("hash_kept_tensors", &expertd::HashKept);
  module.def("options", &expertd::Options);
  module.def("open_matrices", &expertd::OpenMatrices);
  nanobind::class_<expertd::CallerMatrices>(module, "Matrices").def("find", &expertd::FindMatrix);
  nanobind::class_<expertd::CallerMatrix>(module, "Matrix")
      .def_ro("tensor_names", &expertd::CallerMatrix::tensor_names)
      .def("read", &expertd::ReadMatrix, nanobind::arg().noconvert());
}
