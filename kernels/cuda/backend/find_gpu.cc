// This asks the driver itself. The CUDA runtime refuses an old driver before it looks at the cards,
// and so cannot say whether they would be supported.
#include "kernels/cuda/backend/find_gpu.h"

#include <cuda.h>
#include <dlfcn.h>
#include <glob.h>

#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/status.h"

namespace expertd::gpu {
namespace {

constexpr int kHopperMajor = 9;

// Calls into libcuda, which the program does not link. It is never unloaded.
class Driver {
 public:
  explicit Driver(void* library) : library_(library) {}

  template <typename... Arguments>
  CUresult Call(const char* function, Arguments... arguments) const {
    const auto entry = reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(library_, function));
    return entry == nullptr ? CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND : entry(arguments...);
  }

  template <typename... Arguments>
  absl::Status CheckedCall(const char* function, Arguments... arguments) const {
    return Check(function, Call(function, arguments...));
  }

  absl::Status Check(const char* function, CUresult result) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    const char* text = nullptr;
    Call("cuGetErrorString", result, &text);
    return absl::InternalError(absl::StrCat(function, " failed with error ", result, ": ",
                                            text == nullptr ? "no description" : text));
  }

 private:
  void* library_;
};

struct Card {
  std::string name;
  int major = 0;  // Of its compute capability.
  int minor = 0;
};

absl::StatusOr<Card> DescribeCard(const Driver& driver, int ordinal) {
  CUdevice device = 0;
  EXPERTD_RETURN_IF_ERROR(driver.CheckedCall("cuDeviceGet", &device, ordinal));
  std::array<char, 256> name = {};
  EXPERTD_RETURN_IF_ERROR(
      driver.CheckedCall("cuDeviceGetName", name.data(), int{name.size() - 1}, device));
  Card card = {.name = name.data()};
  EXPERTD_RETURN_IF_ERROR(driver.CheckedCall("cuDeviceGetAttribute", &card.major,
                                             CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  EXPERTD_RETURN_IF_ERROR(driver.CheckedCall("cuDeviceGetAttribute", &card.minor,
                                             CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  return card;
}

bool EveryGpuIsHidden() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return false;
  const std::string_view list = visible;
  return list.empty() || list.starts_with('-') || list == "NoDevFiles";  // The last is Slurm's.
}

// For when CUDA shows no GPU. A device node means that this machine or container was given one.
absl::Status AbsentOrBroken(const std::string& symptom) {
  glob_t nodes = {};
  const bool found = glob("/dev/nvidia[0-9]*", 0, nullptr, &nodes) == 0;
  const std::string node = found ? nodes.gl_pathv[0] : "";
  globfree(&nodes);
  if (!found) return absl::NotFoundError(symptom);
  return absl::FailedPreconditionError(absl::StrCat(node, " exists, but ", symptom));
}

// For when the first GPU, which is the one that would be used, is not supported.
absl::Status RefuseFirstCard(const Driver& driver, const Card& first, int count) {
  const std::string reason = absl::StrCat(first.name, " has compute capability ", first.major, ".",
                                          first.minor, "; the kernels need 9.0 (Hopper)");
  for (int ordinal = 1; ordinal < count; ++ordinal) {
    EXPERTD_ASSIGN_OR_RETURN(const Card card, DescribeCard(driver, ordinal));
    if (card.major != kHopperMajor) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        reason, "; name the ", card.name, " first in CUDA_VISIBLE_DEVICES to use that one"));
  }
  return absl::NotFoundError(reason);
}

absl::Status CheckDriverVersion(const Driver& driver) {
  int version = 0;  // 1000 * major + 10 * minor.
  EXPERTD_RETURN_IF_ERROR(driver.CheckedCall("cuDriverGetVersion", &version));
  if (version / 1000 >= CUDA_VERSION / 1000) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the NVIDIA driver is too old: it supports CUDA ", version / 1000, ".",
                   version % 1000 / 10, ", and this program needs CUDA ", CUDA_VERSION / 1000));
}

}  // namespace

absl::Status FindGpu() {
  if (EveryGpuIsHidden()) return absl::NotFoundError("CUDA_VISIBLE_DEVICES hides every GPU");
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    return AbsentOrBroken(absl::StrCat("no NVIDIA driver is installed (", dlerror(), ")"));
  }
  const Driver driver(library);
  const CUresult started = driver.Call("cuInit", 0U);
  if (started == CUDA_ERROR_STUB_LIBRARY) return AbsentOrBroken("libcuda.so.1 is only a stub");
  int count = 0;
  if (started != CUDA_ERROR_NO_DEVICE) {
    EXPERTD_RETURN_IF_ERROR(driver.Check("cuInit", started));
    EXPERTD_RETURN_IF_ERROR(driver.CheckedCall("cuDeviceGetCount", &count));
  }
  if (count == 0) return AbsentOrBroken("CUDA sees no device");
  EXPERTD_ASSIGN_OR_RETURN(const Card first, DescribeCard(driver, 0));
  if (first.major != kHopperMajor) return RefuseFirstCard(driver, first, count);
  return CheckDriverVersion(driver);
}

}  // namespace expertd::gpu
