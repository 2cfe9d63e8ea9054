// expertd._native: the C++ client over host addresses. The package's Python code turns tensors into
// those, and statuses into exceptions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "client/optional_inputs.h"
#include "expertd/client.h"

namespace expertd {
namespace {

namespace nb = nanobind;

// gRPC's threads do not survive a fork, and its locks may be held for ever in the child.
std::atomic<bool> has_connected = false;
std::atomic<bool> is_orphaned = false;

// A forked child leaks what it inherited, since a destructor could wait for those threads.
struct DeleteUnlessOrphaned {
  template <typename T>
  void operator()(T* object) const {
    if (!is_orphaned) delete object;
  }
};

template <typename T>
using Owned = std::unique_ptr<T, DeleteUnlessOrphaned>;

// A server's words need not be UTF-8.
nb::object Text(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

nb::object ToError(const Status& status) {
  if (status.ok()) return nb::none();
  const nb::object make = nb::module_::import_("expertd._errors").attr("error_for");
  return make(static_cast<int>(status.code), Text(status.message));
}

void Check(const Status& status) {
  if (status.ok()) return;
  const nb::object error = ToError(status);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void CheckProcess() {
  if (is_orphaned) {
    Check({StatusCode::kFailedPrecondition,
           "this process was forked after its parent had called a server, and gRPC does not "
           "survive that; use the start method \"spawn\", or fork before the first call"});
  }
  has_connected = true;
}

// At exit Python unwinds a daemon thread that asks for the GIL, which aborts the process once it
// reaches nanobind. So the thread sleeps instead, as it does from Python 3.14 on.
template <typename Take>
void TakeGil(const Take& take) {
  try {
    take();
  } catch (...) {
    while (true) pause();
  }
}

// Whether this thread is one of Python's, and not one on which a CUDA stream runs a call.
thread_local bool is_pythons = false;

// Runs `work` without the GIL, and raises its failure.
template <typename Work>
void Run(const Work& work) {
  CheckProcess();
  is_pythons = true;
  PyThreadState* const thread = PyEval_SaveThread();
  Status status;
  try {
    status = work();
  } catch (const std::exception& error) {
    status = {StatusCode::kInternal, error.what()};
  }
  TakeGil([&] { PyEval_RestoreThread(thread); });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();  // From a signal handler.
  Check(status);
}

// Runs Python's signal handlers, and leaves the exception of one for Run to find.
bool SignalHandlerRaised() {
  if (!is_pythons) return false;
  PyGILState_STATE state = {};
  TakeGil([&] { state = PyGILState_Ensure(); });
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

// Several times as quick as NumPy's `ctypes.data`.
void* AddressOf(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  void* const address = view.buf;
  PyBuffer_Release(&view);
  return address;
}

// From (owner, address, dtype, shape).
MutableTensorView ToView(nb::handle buffer) {
  const auto fields = nb::cast<nb::tuple>(buffer);
  MutableTensorView view = {nb::cast<DType>(fields[2]), nb::cast<Shape>(fields[3])};
  const nb::handle address = fields[1];
  auto* const data = static_cast<std::byte*>(address.is_none() ? AddressOf(fields[0])
                                                               : PyLong_AsVoidPtr(address.ptr()));
  std::size_t bytes = SizeOf(view.dtype);
  for (const std::int64_t extent : view.shape) bytes *= extent;
  if (data == nullptr && bytes > 0) Check({StatusCode::kInvalidArgument, "a tensor has no data"});
  view.bytes = {data, bytes};
  return view;
}

// From the tuple that _native.pyi calls Request.
ForwardCall ToCall(const nb::tuple& request) {
  ForwardCall call = {.hidden_states = AsConst(ToView(request[1])),
                      .output = ToView(request[2]),
                      .routed_only = nb::cast<bool>(request[4]),
                      .allow_partial = nb::cast<bool>(request[5])};
  if (!nb::try_cast(request[0], call.layer)) {
    Check({StatusCode::kInvalidArgument,
           std::string("layer: expected a layer's number, got ") + nb::repr(request[0]).c_str()});
  }
  if (const auto inputs = nb::cast<nb::dict>(request[3]); !inputs.empty()) {
    for (const auto& [name, member] : kOptionalInputs) {
      if (inputs.contains(name)) call.*member = AsConst(ToView(inputs[name]));
    }
  }
  if (const nb::object routes = request[6]; !routes.is_none()) {
    call.routes_used = {ToView(routes[0]), ToView(routes[1])};
  }
  return call;
}

nb::dict ToFields(const ServerInfo& server) {
  nb::dict fields;
  fields["address"] = Text(server.address);
  fields["error"] = ToError(server.status);
  fields["fingerprint"] = server.fingerprint;
  fields["layers"] = server.layers;
  fields["first_expert"] = server.first_expert;
  fields["experts_held"] = server.experts_held;
  return fields;
}

nb::dict ToFields(const ModelInfo& info) {
  nb::dict fields;
  fields["version"] = info.version;
  fields["family"] = info.family;
  fields["fingerprint"] = info.fingerprint;
  fields["device"] = info.device;
  fields["layers"] = info.layers;
  fields["hidden_size"] = info.hidden_size;
  fields["expert_width"] = info.expert_width;
  fields["num_experts"] = info.num_experts;
  fields["top_k"] = info.top_k;
  fields["compute_dtype"] = nb::cast(info.compute_dtype).attr("name");
  fields["max_batch_tokens"] = info.max_batch_tokens;
  fields["max_message_bytes"] = info.max_message_bytes;
  fields["max_top_k"] = info.max_top_k;
  fields["first_expert"] = info.first_expert;
  fields["experts_held"] = info.experts_held;
  fields["latent_size"] = info.latent_size;
  fields["shared_width"] = info.shared_width;
  fields["needs_router_input"] = info.needs_router_input;
  fields["formats"] = info.formats;
  fields["weight_bytes"] = info.weight_bytes;
  nb::list servers;
  for (const ServerInfo& server : info.servers) servers.append(ToFields(server));
  fields["servers"] = servers;
  return fields;
}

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
                          stats.batch_tokens, stats.retries);
  }

 private:
  nb::tuple request_;  // It owns the buffers, so it must outlast `call_`.
  Owned<PendingCall> call_{new PendingCall()};
};

class NativeClient {
 public:
  NativeClient(std::string target, std::int64_t timeout_ms, std::int64_t connect_timeout_ms,
               std::string fingerprint, std::string tls_cert, std::string tls_key,
               std::string tls_ca, std::string tls_server_name)
      : client_(new Client({.target = std::move(target),
                            .timeout = std::chrono::milliseconds(timeout_ms),
                            .connect_timeout = std::chrono::milliseconds(connect_timeout_ms),
                            .fingerprint = std::move(fingerprint),
                            .tls = {std::move(tls_cert), std::move(tls_key), std::move(tls_ca)},
                            .tls_server_name = std::move(tls_server_name),
                            .interrupted = SignalHandlerRaised})) {}

  const Client& client() const { return *client_; }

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
  Owned<Client> client_;
};

// Calls that a CUDA stream runs when their turn comes. After a failure the rest are skipped.
class OrderedCalls {
 public:
  OrderedCalls() = default;
  OrderedCalls(const OrderedCalls&) = delete;
  OrderedCalls& operator=(const OrderedCalls&) = delete;
  ~OrderedCalls() { static_cast<void>(Close()); }

  // `launch` is the address of cuLaunchHostFunc.
  void Add(const nb::object& client, const nb::tuple& request, std::uintptr_t launch,
           std::uintptr_t stream) {
    using Launch = int (*)(void* stream, void (*function)(void*), void* argument);
    auto turn = std::make_unique<Turn>(shared_, &nb::cast<const NativeClient&>(client).client(),
                                       ToCall(request));
    owners_.append(nb::make_tuple(client, request));
    Run([&]() -> Status {
      Turn* const given = turn.release();
      const int error =
          std::bit_cast<Launch>(launch)(std::bit_cast<void*>(stream), TakeTurn, given);
      if (error == 0) return {};
      turn.reset(given);
      return {StatusCode::kInternal,
              "cannot queue the call on its stream: CUDA error " + std::to_string(error)};
    });
  }

  // Raises the first failure. The streams must have been waited for.
  void Finish() { Check(Close()); }

 private:
  struct Shared {
    std::mutex mutex;  // Held during a call.
    Status status;
  };

  struct Turn {
    std::shared_ptr<Shared> shared;
    const Client* client;
    ForwardCall call;
  };

  static void TakeTurn(void* argument) {
    const std::unique_ptr<Turn> turn(static_cast<Turn*>(argument));
    const std::lock_guard lock(turn->shared->mutex);
    Status& status = turn->shared->status;
    if (status.ok()) status = turn->client->Forward(turn->call);
  }

  // From now on no call touches its buffers.
  Status Close() {
    const std::lock_guard lock(shared_->mutex);
    return std::exchange(shared_->status, {StatusCode::kCancelled, "the calls were given up"});
  }

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  nb::list owners_;
};

}  // namespace
}  // namespace expertd

NB_MODULE(_native, module) {
  namespace nb = nanobind;
  using expertd::DType, expertd::NativeCall, expertd::NativeClient, std::string;

  // Debian's Abseil tracks lock order by default, which nearly halves gRPC's call rate.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  pthread_atfork(nullptr, nullptr, [] { expertd::is_orphaned = expertd::has_connected.load(); });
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
  nb::class_<NativeCall>(module, "Call")
      .def("done", &NativeCall::Done)
      .def("cancel", &NativeCall::Cancel)
      .def("wait", &NativeCall::Wait);
  nb::class_<expertd::OrderedCalls>(module, "OrderedCalls")
      .def(nb::init())
      .def("add", &expertd::OrderedCalls::Add)
      .def("finish", &expertd::OrderedCalls::Finish);
  nb::class_<NativeClient>(module, "Client")
      .def(nb::init<string, std::int64_t, std::int64_t, string, string, string, string, string>())
      .def("describe", &NativeClient::Describe)
      .def("forward", &NativeClient::Forward)
      .def("submit", &NativeClient::Submit);
}
