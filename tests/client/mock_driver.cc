// NVIDIA's driver, as far as CudaCaller and its tests use it. A stream is a thread, device memory
// is the host's, and the only kernel is the client's copy. It is built against cuda.h, so it also
// checks the client's own declarations of the driver's types.
#include <cuda.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "client/cuda/copy_kernel.h"
#include "client/cuda/driver.h"

// NOLINTBEGIN(performance-no-int-to-ptr, readability-*): the names and types are NVIDIA's.

using Operation = std::function<void()>;

struct CUuserObject_st {
  std::shared_ptr<void> reference;
};

struct CUgraph_st {
  std::vector<Operation> operations;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st {
  void Add(Operation operation) {
    if (capture) return capture->operations.push_back(std::move(operation));
    last = std::async(std::launch::async,
                      [before = std::move(last), operation = std::move(operation)]() mutable {
                        if (before.valid()) before.get();
                        std::exchange(operation, nullptr)();
                      });
  }

  std::unique_ptr<CUgraph_st> capture;
  std::future<void> last;
};

namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::atomic<int> captures = 0;

CUresult UnlessItBreaksACapture() {
  const bool breaks = captures > 0 && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return breaks ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

template <typename Result, typename Value>
CUresult Give(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

template <typename Object>
CUresult Delete(Object* object) {
  delete object;
  return CUDA_SUCCESS;
}

void* OnHost(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

std::atomic_ref<std::uint32_t> WordAt(CUdeviceptr address) {
  return std::atomic_ref(*static_cast<std::uint32_t*>(OnHost(address)));
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return Give(context, reinterpret_cast<CUcontext>(&captures));
}
CUresult cuGetErrorString(CUresult, const char** text) { return Give(text, "mock failure"); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return Give(address, reinterpret_cast<CUdeviceptr>(new std::byte[bytes]));
}
CUresult cuMemFree(CUdeviceptr address) {
  delete[] static_cast<std::byte*>(OnHost(address));
  return CUDA_SUCCESS;
}
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  std::memcpy(OnHost(to), OnHost(from), bytes);
  return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }
CUresult cuMemHostRegister(void*, size_t, unsigned flags) {
  if (flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return UnlessItBreaksACapture();
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned) {
  return Give(address, reinterpret_cast<CUdeviceptr>(host));
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return Give(stream, new CUstream_st()); }
CUresult cuStreamDestroy(CUstream stream) { return Delete(stream); }
CUresult cuStreamSynchronize(CUstream stream) {
  if (stream->last.valid()) stream->last.get();
  return CUDA_SUCCESS;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned) {
  for (const CUstreamBatchMemOpParams& operation : std::span(operations, count)) {
    const auto write = operation.writeValue;
    const auto wait = operation.waitValue;
    if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 && write.flags == 0) {
      stream->Add([write] { WordAt(write.address) = write.value; });
    } else if (operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 &&
               wait.flags == CU_STREAM_WAIT_VALUE_EQ) {
      stream->Add([wait] {
        while (WordAt(wait.address) != wait.value) {
          std::this_thread::sleep_for(std::chrono::microseconds(20));
        }
      });
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary*, const void*, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return UnlessItBreaksACapture();
}
CUresult cuLibraryGetKernel(CUkernel*, CUlibrary, const char*) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction, unsigned ctas, unsigned rows, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (ctas == 0) return CUDA_ERROR_INVALID_VALUE;
  const std::uint64_t reach = std::uint64_t{ctas} * threads * expertd::cuda::kCopyBytesPerThread;
  for (const auto& copy : std::span(static_cast<const expertd::cuda::Copy*>(arguments[0]), rows)) {
    stream->Add([copy, reach] { cuMemcpy(copy.to, copy.from, std::min(copy.bytes, reach)); });
  }
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Give(mode, std::exchange(capture_mode, *mode));
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  ++captures;
  stream->capture = std::make_unique<CUgraph_st>();
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  --captures;
  return Give(graph, stream->capture.release());
}
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t*,
                                   CUgraph* graph, const CUgraphNode**, size_t*) {
  *graph = stream->capture.get();
  return Give(status,
              stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  if (count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_INVALID_VALUE;
  return Give(object, new CUuserObject_st{{argument, destroy}});
}
CUresult cuUserObjectRelease(CUuserObject object, unsigned) { return Delete(object); }
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  graph->objects.push_back(object->reference);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return Give(executable, new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)});
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  stream->Add([graph = executable->graph] {
    for (const Operation& operation : graph->operations) operation();
  });
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return Delete(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return Delete(executable); }

}  // extern "C"

// NOLINTEND(performance-no-int-to-ptr, readability-*)
