// Calls on tensors in a GPU's memory. They take their turn in a CUDA stream, and a CUDA graph can
// capture them. This header needs no part of CUDA: the library finds the driver at run time.
#pragma once

#include <cstdint>
#include <memory>

#include "expertd/client.h"

namespace expertd {

// A stream cannot return a status. So a call that fails fills its outputs with NaN and lets the
// stream go on, by the client's deadline at the latest, and this object keeps the failure.
//
// Thread-safe. Calls that are queued or captured keep what they need, and may outlive it.
class CudaCaller {
 public:
  // What a failed call's output holds. Zeros suit a program that always checks, and in which NaN
  // could make later kernels fail.
  enum class Filler : std::uint8_t { kNaN, kZeros };

  explicit CudaCaller(std::shared_ptr<const Client> client, Filler filler = Filler::kNaN);

  // Queues `call` on `stream`, a cudaStream_t of the current context, and returns without waiting.
  // Its tensors must be in that GPU's memory. It fails at once if they disagree with each other.
  Status Enqueue(const ForwardCall& call, void* stream) const;

  // The first failure among the calls that have run. It does not wait: synchronise the stream, then
  // ask, and only then use the results. Until a failure is taken, later calls are not sent, and
  // give NaN too. So discard whatever was queued before it was taken.
  Status TakeFailure() const;

  class Sender;

 private:
  std::shared_ptr<Sender> sender_;
};

}  // namespace expertd
