// What every RPC does with a request: admits it, has the engine run it, and counts it.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "net/event_loop.h"
#include "server/call/admission.h"
#include "server/call/unread_replies.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace expertd {

// Thread-safe.
class RequestPath {
 public:
  struct Caller {
    std::string peer;  // The connection's address.
    Clock::time_point deadline;
    UnreadReplies::HangUp hang_up = nullptr;  // Null if a reply holds nothing once it is sent.
  };

  // Without success, only the outcome means anything.
  using Respond = std::function<void(const AdmittedCall&, const Outcome&)>;

  // All four must outlive the path.
  RequestPath(const ServedModel& model, Engine& engine, BufferPool& pool, Metrics& metrics);

  const ServedModel& model() const { return model_; }
  absl::Status Availability() const { return engine_.Availability(); }

  // Calls `respond` exactly once, on any thread. `caller` and `cancelled` must last until then.
  // `call` is what the transport's codec made of the request, or why it could not. `loop` is the
  // transport's, which sends the reply. With none, `respond` must be quick.
  void Run(EventLoop* loop, const Caller& caller, const absl::StatusOr<LayerCall>& call,
           const std::atomic<bool>& cancelled, Respond respond);

  // Counts a request whose message could not be parsed.
  void CountUnreadable(const absl::Status& status);

 private:
  struct Exchange;

  absl::Status Prepare(const LayerCall& call, Exchange& exchange);
  void Answer(Exchange& exchange, const Outcome& outcome);

  const ServedModel& model_;
  Engine& engine_;
  BufferPool& pool_;
  Metrics& metrics_;
  UnreadReplies unread_;
};

}  // namespace expertd
