// Calls that a CUDA stream runs when their turn comes.
#pragma once

#include <cstdint>
#include <memory>

#include "client/python/interpreter.h"

namespace expertd::python {

// After a failure the rest are skipped.
class OrderedCalls {
 public:
  OrderedCalls();
  OrderedCalls(const OrderedCalls&) = delete;
  OrderedCalls& operator=(const OrderedCalls&) = delete;
  ~OrderedCalls() { static_cast<void>(Close()); }

  // `owner` keeps `client` alive. `launch` is the address of cuLaunchHostFunc.
  void Add(const nb::object& owner, const Client& client, const nb::tuple& request,
           std::uintptr_t launch, std::uintptr_t stream);

  // Raises the first failure. The streams must have been waited for.
  void Finish() { Check(Close()); }

 private:
  struct Shared;
  struct Turn;

  static void TakeTurn(void* argument);

  // From now on no call touches its buffers.
  Status Close();

  std::shared_ptr<Shared> shared_;
  nb::list owners_;
};

}  // namespace expertd::python
