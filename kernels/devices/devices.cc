#include "kernels/devices/devices.h"

#include <utility>

#include "base/status.h"
#include "kernels/cpu/cpu_backend.h"

#ifdef EXPERTD_WITH_CUDA
#include "kernels/cuda/backend/cuda_backend.h"
#endif

namespace expertd {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> OpenGpu() {
#ifdef EXPERTD_WITH_CUDA
  return gpu::CudaBackend::Create();
#else
  return absl::NotFoundError("this program was built without the CUDA Toolkit");
#endif
}

}  // namespace

absl::StatusOr<OpenedDevice> OpenDevice(const std::string& name, int cpu_threads) {
  if (name == "cpu") return OpenedDevice{.backend = cpu::CreateCpuBackend(cpu_threads)};
  if (name != "cuda" && name != "auto") {
    return Invalid("the device must be auto, cuda or cpu, got '", name, "'");
  }
  absl::StatusOr<std::unique_ptr<Backend>> gpu = OpenGpu();
  if (gpu.ok()) return OpenedDevice{.backend = *std::move(gpu)};
  if (name == "cuda") return About("cannot use a GPU", gpu.status());
  if (!absl::IsNotFound(gpu.status())) {
    return absl::Status(gpu.status().code(),
                        absl::StrCat("cannot use the GPU: ", gpu.status().message(),
                                     "; pass --device=cpu to run without it"));
  }
  return OpenedDevice{.backend = cpu::CreateCpuBackend(cpu_threads),
                      .why_no_gpu = std::string(gpu.status().message())};
}

}  // namespace expertd
