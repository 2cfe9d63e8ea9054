// Living beside the interpreter: exceptions, the GIL, signals and forks.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "expertd/client.h"

namespace expertd::python {

namespace nb = nanobind;

// A server's words need not be UTF-8.
nb::object Text(const std::string& text);

// The exception for a status, or None.
nb::object ToError(const Status& status);

// Raises a failure.
void Check(const Status& status);

// gRPC's threads do not survive a fork, and its locks may be held for ever in the child. Call
// WatchForForks once, and CheckProcess, which raises in such a child, before any use of gRPC.
void WatchForForks();
void CheckProcess();
bool IsOrphaned();

// A forked child leaks what it inherited, since a destructor could wait for those threads.
struct DeleteUnlessOrphaned {
  template <typename T>
  void operator()(T* object) const {
    if (!IsOrphaned()) delete object;
  }
};

template <typename T>
using Owned = std::unique_ptr<T, DeleteUnlessOrphaned>;

// Runs `work` without the GIL, and raises its failure.
void Run(absl::FunctionRef<Status()> work);

// Runs Python's signal handlers, and leaves the exception of one for Run to find.
bool SignalHandlerRaised();

}  // namespace expertd::python
