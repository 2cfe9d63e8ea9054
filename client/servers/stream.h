// One gRPC call that carries requests: ForwardStream, or Forward for a single one.
#pragma once

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "client/servers/loop.h"
#include "net/operation_queue.h"
#include "proto/codec.h"

namespace expertd {

// Thread-safe. Handlers run on the loop, or inside Abort, with no lock held. It keeps itself alive
// while it reads.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  static std::shared_ptr<Stream> Open(const std::shared_ptr<grpc::Channel>& channel, bool single);

  bool ended() const;

  // Calls `on_sent` once the request has left or failed to, and `on_reply` once unless the request
  // is cancelled first. `id` is the one in the request.
  void Send(std::uint64_t id, const grpc::ByteBuffer& request, std::function<void()> on_sent,
            OnReply on_reply);

  void Cancel(std::uint64_t id);

  // Fails every request, now and later, with `status`.
  void Abort(const absl::Status& status);

 private:
  explicit Stream(bool single) : single_(single) {}

  void Write(const grpc::ByteBuffer& message, std::function<void()> on_sent, std::uint64_t id = 0);
  void ReadIfDue();
  void Read();
  void OnRead();
  OnReply Take(std::uint64_t id);

  const bool single_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  OperationQueue writes_{ClientLoop()};
  grpc::ByteBuffer message_;
  grpc::Status final_status_;

  mutable Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // It includes those to requests that were cancelled after they left.
  int replies_due_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::uint64_t, OnReply> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
