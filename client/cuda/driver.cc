#include "client/cuda/driver.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/status.h"
#include "client/cuda/copy_kernel.h"

namespace expertd::cuda {
namespace {

// As in cuda.h.
constexpr unsigned kHostRegisterPortable = 1;
constexpr unsigned kHostRegisterDeviceMap = 2;
constexpr int kCaptureStatusNone = 0;
constexpr int kCaptureStatusInvalidated = 2;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kUserObjectNoDestructorSync = 1;
constexpr int kMemOpWaitValue32 = 1;
constexpr int kMemOpWriteValue32 = 2;
constexpr unsigned kWaitValueEqual = 1;

struct MemOp {
  int operation = 0;
  DeviceAddress address = 0;
  std::uint64_t value = 0;
  unsigned flags = 0;
  std::array<std::uint64_t, 2> reserved = {};
};
static_assert(sizeof(MemOp) == 48, "the size of CUstreamBatchMemOpParams");
static_assert(sizeof(Copy) == 24 && kMaxCopies == 6, "the copy kernel's argument");

// A function of the driver. It returns a CUresult, which a call turns into a status.
template <typename... Parameters>
class Function {
 public:
  Function(void* library, const char* name)
      : library_(library), name_(name), address_(dlsym(library, name)) {}

  absl::Status operator()(Parameters... arguments) const {
    if (address_ == nullptr) {
      return absl::FailedPreconditionError(
          absl::StrCat("the NVIDIA driver lacks ", name_, "; it must be for CUDA 12 or later"));
    }
    const int result = reinterpret_cast<int (*)(Parameters...)>(address_)(arguments...);
    if (result == 0) return absl::OkStatus();
    const char* text = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(dlsym(library_, "cuGetErrorString"))(result,
                                                                                      &text);
    return absl::InternalError(
        absl::StrCat(name_, " failed: ", text == nullptr ? absl::StrCat("error ", result) : text));
  }

 private:
  void* library_;
  const char* name_;
  void* address_;
};

}  // namespace

struct Driver::Functions {
  void* library;
  Function<void**> get_context{library, "cuCtxGetCurrent"};
  Function<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Function<void*, std::size_t, unsigned> register_memory{library, "cuMemHostRegister_v2"};
  Function<DeviceAddress*, void*, unsigned> get_device_address{library,
                                                               "cuMemHostGetDevicePointer_v2"};
  Function<void*, int*, void*, void**, void*, void*> get_capture_info{library,
                                                                      "cuStreamGetCaptureInfo_v2"};
  Function<void**, void*, void (*)(void*), unsigned, unsigned> create_user_object{
      library, "cuUserObjectCreate"};
  Function<void*, void*, unsigned, unsigned> retain_user_object{library, "cuGraphRetainUserObject"};
  Function<void*, unsigned> release_user_object{library, "cuUserObjectRelease"};
  Function<void*, unsigned, MemOp*, unsigned> run_mem_ops{library, "cuStreamBatchMemOp_v2"};
  Function<void**, const void*, void*, void*, unsigned, void*, void*, unsigned> load_library{
      library, "cuLibraryLoadData"};
  Function<void**, void*, const char*> get_kernel{library, "cuLibraryGetKernel"};
  // The kernel, the grid, the CTA, shared memory, the stream, the arguments and extras.
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
           void**, void**>
      launch{library, "cuLaunchKernel"};
};

// Lets this thread allocate and load code, which a capture would otherwise take for a mistake.
class Driver::RelaxedCapture {
 public:
  explicit RelaxedCapture(const Functions& cu) : cu_(cu) { Exchange(); }
  ~RelaxedCapture() { Exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  void Exchange() { cu_.exchange_capture_mode(&mode_).IgnoreError(); }

  const Functions& cu_;
  int mode_ = kCaptureModeRelaxed;
};

absl::StatusOr<const Driver*> Driver::Get() {
  static const auto& driver = *new absl::StatusOr<const Driver*>(Load());
  return driver;
}

absl::StatusOr<const Driver*> Driver::Load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("no NVIDIA driver: ", dlerror()));
  }
  static const Functions cu = {library};
  const RelaxedCapture relaxed(cu);
  void* code = nullptr;
  void* kernel = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      cu.load_library(&code, kCopyKernel, nullptr, nullptr, 0, nullptr, nullptr, 0));
  EXPERTD_RETURN_IF_ERROR(cu.get_kernel(&kernel, code, kCopyKernelName));
  return new Driver(cu, kernel);
}

absl::StatusOr<void*> Driver::CurrentContext() const {
  void* context = nullptr;
  EXPERTD_RETURN_IF_ERROR(cu_.get_context(&context));
  if (context == nullptr) {
    return absl::FailedPreconditionError("this thread has no CUDA context; call cudaSetDevice");
  }
  return context;
}

// The driver's own pinned memory would vanish with its context at exit, under a thread that polls.
// A shared mapping keeps its pages when the process forks.
absl::StatusOr<PinnedMemory> Driver::Pin(std::size_t bytes) const {
  void* const host =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, /*fd=*/-1, 0);
  if (host == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot allocate a call's buffer");
  const RelaxedCapture relaxed(cu_);
  absl::Status registered =
      cu_.register_memory(host, bytes, kHostRegisterPortable | kHostRegisterDeviceMap);
  if (!registered.ok()) {
    munmap(host, bytes);
    return registered;
  }
  PinnedMemory memory = {.bytes = {static_cast<std::byte*>(host), bytes}};
  EXPERTD_RETURN_IF_ERROR(cu_.get_device_address(&memory.on_device, host, 0));
  return memory;
}

absl::StatusOr<void*> Driver::CapturingGraph(void* stream) const {
  int status = kCaptureStatusNone;
  void* graph = nullptr;
  EXPERTD_RETURN_IF_ERROR(cu_.get_capture_info(stream, &status, nullptr, &graph, nullptr, nullptr));
  if (status == kCaptureStatusInvalidated) {
    return absl::FailedPreconditionError("the stream's capture has already failed");
  }
  return status == kCaptureStatusNone ? nullptr : graph;
}

absl::Status Driver::TieToGraph(void* graph, void (*release)(void*), void* argument) const {
  void* object = nullptr;
  absl::Status status =
      cu_.create_user_object(&object, argument, release, 1, kUserObjectNoDestructorSync);
  if (!status.ok()) {
    release(argument);
    return status;
  }
  status = cu_.retain_user_object(graph, object, 1, 0);
  status.Update(cu_.release_user_object(object, 1));
  return status;
}

absl::Status Driver::Signal(void* stream, DeviceAddress word, std::uint32_t value,
                            std::optional<std::uint32_t> reply) const {
  std::array operations = {MemOp{kMemOpWriteValue32, word, value},
                           MemOp{kMemOpWaitValue32, word, reply.value_or(0), kWaitValueEqual}};
  return cu_.run_mem_ops(stream, reply ? 2 : 1, operations.data(), 0);
}

absl::Status Driver::Run(void* stream, std::span<const Copy> copies) const {
  constexpr unsigned kThreads = 128;
  constexpr std::uint64_t kBytesPerCta = std::uint64_t{kThreads} * kCopyBytesPerThread;
  const std::uint64_t longest = std::ranges::max(copies, {}, &Copy::bytes).bytes;
  if (longest == 0) return absl::OkStatus();
  std::array<Copy, kMaxCopies> argument;
  std::ranges::copy(copies, argument.begin());
  void* arguments = argument.data();
  const RelaxedCapture relaxed(cu_);  // The first launch on a GPU loads the kernel.
  return cu_.launch(copy_kernel_, (longest + kBytesPerCta - 1) / kBytesPerCta, copies.size(), 1,
                    kThreads, 1, 1, 0, stream, &arguments, nullptr);
}

}  // namespace expertd::cuda
