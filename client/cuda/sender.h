// What a CudaCaller shares with its calls: the client, and their first failure.
#pragma once

#include <memory>
#include <utility>

#include "base/mutex.h"
#include "expertd/cuda_caller.h"

namespace expertd {

// Thread-safe.
class CudaCaller::Sender {
 public:
  Sender(std::shared_ptr<const Client> client, Filler filler)
      : client_(std::move(client)), filler_(filler) {}

  Filler filler() const { return filler_; }

  // Runs a call on host memory, unless a failure is waiting to be taken. True if it succeeded.
  bool Forward(const ForwardCall& call) {
    if (const MutexLock lock(mutex_); !failure_.ok()) return false;
    const Status status = client_->Forward(call);
    if (!status.ok()) Fail(status);
    return status.ok();
  }

  void Fail(const Status& status) {
    const MutexLock lock(mutex_);
    if (failure_.ok()) failure_ = status;
  }

  Status TakeFailure() {
    const MutexLock lock(mutex_);
    return std::exchange(failure_, {});
  }

 private:
  const std::shared_ptr<const Client> client_;
  const Filler filler_;
  Mutex mutex_;
  Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
