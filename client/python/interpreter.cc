#include "client/python/interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace expertd::python {

namespace {

std::atomic<bool> has_connected = false;
std::atomic<bool> is_orphaned = false;

// Whether this thread is one of Python's, and not one that sends a CUDA stream's calls.
thread_local bool is_pythons = false;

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

}  // namespace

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

void WatchForForks() {
  pthread_atfork(nullptr, nullptr, [] { is_orphaned = has_connected.load(); });
}

bool IsOrphaned() { return is_orphaned; }

void CheckProcess() {
  if (is_orphaned) {
    Check({StatusCode::kFailedPrecondition,
           "this process was forked after its parent had called a server, and gRPC does not "
           "survive that; use the start method \"spawn\", or fork before the first call"});
  }
  has_connected = true;
}

void Run(absl::FunctionRef<Status()> work) {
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

bool SignalHandlerRaised() {
  if (!is_pythons) return false;
  PyGILState_STATE state = {};
  TakeGil([&] { state = PyGILState_Ensure(); });
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

}  // namespace expertd::python
