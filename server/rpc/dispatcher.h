// Accepts a server's asynchronous calls, and knows which are open.
#pragma once

#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "base/mutex.h"
#include "net/event_loop.h"
#include "server/rpc/request_path.h"

namespace expertd {

class Dispatcher;

// One call. It lives for as long as a handler holds it. Its functions run on any thread, and
// OnCancelled and Close at any time.
class ServerCall : public std::enable_shared_from_this<ServerCall> {
 public:
  explicit ServerCall(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}
  virtual ~ServerCall();
  ServerCall(const ServerCall&) = delete;
  ServerCall& operator=(const ServerCall&) = delete;

 protected:
  EventLoop& loop() const;
  grpc::ServerContext& context() { return context_; }
  RequestPath::Caller IdentifyCaller();

  // `function`, holding this call.
  template <typename Function>
  auto Holding(Function function) {
    return [self = shared_from_this(), function = std::move(function)](const auto&... arguments) {
      function(arguments...);
    };
  }

  // For an operation whose end needs no action.
  EventLoop::Handler Hold() {
    return Holding([](bool) {});
  }

 private:
  friend class Dispatcher;

  // Asks gRPC for the method's next call.
  virtual void Await(grpc::ServerCompletionQueue* queue, void* tag) = 0;
  virtual void OnArrived() = 0;
  virtual void OnCancelled() {}
  // The server is stopping: a call that could go on for ever must end.
  virtual void Close() {}

  Dispatcher& dispatcher_;
  grpc::ServerContext context_;
};

// Thread-safe. Shut the server down before destroying it.
class Dispatcher {
 public:
  using Factory = std::function<std::shared_ptr<ServerCall>()>;

  Dispatcher(grpc::ServerCompletionQueue& queue, int threads, EventLoop::Manner manner);

  // Has one method's calls handled by a `Call(*this, service)` each, once the server has started.
  template <typename Call, typename Service>
  void Accept(Service& service) {
    // More than these wait inside gRPC.
    constexpr int kCallsAwaited = 16;
    for (int i = 0; i < kCallsAwaited; ++i) {
      Await([this, &service] { return std::make_shared<Call>(*this, service); });
    }
  }

  EventLoop& loop() { return loop_; }

  // Closes calls, from now on too. Returns when none is open, or after `timeout`.
  void CloseCalls(Clock::duration timeout);

 private:
  friend class ServerCall;

  void Await(const Factory& factory);
  void Open(const std::shared_ptr<ServerCall>& call);
  void Remove(ServerCall* call);

  grpc::ServerCompletionQueue& queue_;
  Mutex mutex_;
  std::condition_variable none_open_;
  std::map<ServerCall*, std::weak_ptr<ServerCall>> open_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  EventLoop loop_;
};

}  // namespace expertd
