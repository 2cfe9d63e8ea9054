// From a call in a transport's buffers to a request for the engine.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "server/call/layer_call.h"
#include "server/call/served_model.h"
#include "server/engine/buffer_pool.h"
#include "server/engine/request.h"

namespace expertd {

struct AdmittedCall {
  Request request;
  std::shared_ptr<std::byte> buffer;  // Holds what `request` has in the pool.
  bool return_routing = false;
};

// Checks everything about a call against `model`, and copies its tensors, once, into the pool.
// Of a call in shared memory, the hidden states and the output stay where they are.
absl::StatusOr<AdmittedCall> Admit(const LayerCall& call, const ServedModel& model,
                                   BufferPool& pool, BufferPool::Owner owner);

}  // namespace expertd
