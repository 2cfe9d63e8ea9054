// expertd._native: the C++ client over addresses. The package's Python code turns tensors into
// those, and statuses into exceptions.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <bit>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "client/python/conversions.h"
#include "client/python/interpreter.h"
#include "expertd/client.h"
#include "expertd/cuda_caller.h"
#include "expertd/shared_buffer.h"

namespace expertd::python {
namespace {

class NativeCall {
 public:
  explicit NativeCall(nb::tuple request) : request_(std::move(request)) {}

  void Start(const Client& client) {
    const ForwardCall call = ToCall(request_);
    Run([&] {
      *call_ = client.Submit(call);
      return Status();
    });
  }

  bool Done() const {
    CheckProcess();
    return call_->Done();
  }

  void Cancel() const {
    CheckProcess();
    call_->Cancel();
  }

  nb::tuple Wait() const {
    ForwardStats stats;
    Run([&] { return call_->Wait(&stats); });
    return nb::make_tuple(stats.round_trip_seconds, stats.queue_seconds, stats.compute_seconds,
                          stats.batch_tokens, stats.retries, stats.call_id);
  }

 private:
  nb::tuple request_;  // It owns the buffers, so it must outlast `call_`.
  Owned<PendingCall> call_{new PendingCall()};
};

class NativeClient {
 public:
  NativeClient(std::string target, std::int64_t timeout_ms, std::int64_t connect_timeout_ms,
               std::string fingerprint, std::string tls_cert, std::string tls_key,
               std::string tls_ca, std::string tls_server_name, std::map<int, std::string> digests)
      : client_(new Client({.target = std::move(target),
                            .timeout = std::chrono::milliseconds(timeout_ms),
                            .connect_timeout = std::chrono::milliseconds(connect_timeout_ms),
                            .fingerprint = std::move(fingerprint),
                            .tls = {std::move(tls_cert), std::move(tls_key), std::move(tls_ca)},
                            .tls_server_name = std::move(tls_server_name),
                            .interrupted = SignalHandlerRaised,
                            .digests = std::move(digests)}),
                DeleteUnlessOrphaned()) {}

  const std::shared_ptr<const Client>& client() const { return client_; }

  nb::dict Describe() const {
    ModelInfo info;
    Run([&] { return client_->Describe(info); });
    return ToFields(info);
  }

  void Forward(const nb::tuple& request) const {
    const ForwardCall call = ToCall(request);
    Run([&] { return client_->Forward(call); });
  }

  NativeCall Submit(nb::tuple request) const {
    NativeCall call(std::move(request));
    call.Start(*client_);
    return call;
  }

 private:
  std::shared_ptr<const Client> client_;
};

class NativeCudaCaller {
 public:
  NativeCudaCaller(const NativeClient& client, bool zeros)
      : caller_(client.client(), zeros ? CudaCaller::Filler::kZeros : CudaCaller::Filler::kNaN) {}

  void Enqueue(const nb::tuple& request, std::uintptr_t stream) const {
    const ForwardCall call = ToCall(request);
    Run([&] { return caller_.Enqueue(call, std::bit_cast<void*>(stream)); });
  }

  void RaiseFailure() const { Check(caller_.TakeFailure()); }

 private:
  CudaCaller caller_;
};

nb::ndarray<nb::numpy, std::uint8_t> SharedBytes(std::size_t bytes) {
  auto buffer = std::make_unique<SharedBuffer>();
  Check(buffer->Allocate(bytes));
  std::byte* const data = buffer->bytes().data();
  const auto release = [](void* owned) noexcept { delete static_cast<SharedBuffer*>(owned); };
  return {data, {bytes}, nb::capsule(buffer.release(), release)};
}

}  // namespace
}  // namespace expertd::python

NB_MODULE(_native, module) {
  using namespace expertd::python;  // NOLINT(google-build-using-namespace)
  using expertd::DType, std::string;

  // Debian's Abseil tracks lock order by default, which nearly halves gRPC's call rate.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  WatchForForks();
  // A client that a daemon thread or a traceback holds at exit is no leak worth a warning.
  nb::set_leak_warnings(false);

  module.attr("VERSION") = EXPERTD_VERSION;
  // The names are those of torch and NumPy.
  nb::enum_<DType>(module, "DType")
      .value("bfloat16", DType::kBF16)
      .value("float16", DType::kF16)
      .value("float32", DType::kF32)
      .value("int32", DType::kI32)
      .value("int64", DType::kI64)
      .value("float8_e4m3fn", DType::kF8E4M3);
  module.def("default_output_type", &expertd::DefaultOutputType);
  module.def("shared_bytes", &SharedBytes);
  nb::class_<NativeCall>(module, "Call")
      .def("done", &NativeCall::Done)
      .def("cancel", &NativeCall::Cancel)
      .def("wait", &NativeCall::Wait);
  nb::class_<NativeClient>(module, "Client")
      .def(nb::init<string, std::int64_t, std::int64_t, string, string, string, string, string,
                    std::map<int, string>>())
      .def("describe", &NativeClient::Describe)
      .def("forward", &NativeClient::Forward)
      .def("submit", &NativeClient::Submit);
  nb::class_<NativeCudaCaller>(module, "CudaCaller")
      .def(nb::init<const NativeClient&, bool>(), nb::arg(), nb::arg("zeros") = false)
      .def("enqueue", &NativeCudaCaller::Enqueue)
      .def("check", &NativeCudaCaller::RaiseFailure);
}
