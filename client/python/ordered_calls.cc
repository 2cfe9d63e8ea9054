#include "client/python/ordered_calls.h"

#include <bit>
#include <string>
#include <utility>

#include "base/mutex.h"
#include "client/python/conversions.h"

namespace expertd::python {

struct OrderedCalls::Shared {
  Mutex mutex;  // Held during a call.
  Status status ABSL_GUARDED_BY(mutex);
};

struct OrderedCalls::Turn {
  std::shared_ptr<Shared> shared;
  const Client* client;
  ForwardCall call;
};

OrderedCalls::OrderedCalls() : shared_(std::make_shared<Shared>()) {}

void OrderedCalls::Add(const nb::object& owner, const Client& client, const nb::tuple& request,
                       std::uintptr_t launch, std::uintptr_t stream) {
  using Launch = int (*)(void* stream, void (*function)(void*), void* argument);
  auto turn = std::make_unique<Turn>(shared_, &client, ToCall(request));
  owners_.append(nb::make_tuple(owner, request));
  Run([&]() -> Status {
    Turn* const given = turn.release();
    const int error = std::bit_cast<Launch>(launch)(std::bit_cast<void*>(stream), TakeTurn, given);
    if (error == 0) return {};
    turn.reset(given);
    return {StatusCode::kInternal,
            "cannot queue the call on its stream: CUDA error " + std::to_string(error)};
  });
}

void OrderedCalls::TakeTurn(void* argument) {
  const std::unique_ptr<Turn> turn(static_cast<Turn*>(argument));
  Shared& shared = *turn->shared;
  const MutexLock lock(shared.mutex);
  if (shared.status.ok()) shared.status = turn->client->Forward(turn->call);
}

Status OrderedCalls::Close() {
  const MutexLock lock(shared_->mutex);
  return std::exchange(shared_->status, {StatusCode::kCancelled, "the calls were given up"});
}

}  // namespace expertd::python
