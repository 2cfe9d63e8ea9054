// What every RPC does with a request: decodes it, has the engine run it, and accounts for it.
#pragma once

#include <grpcpp/server_context.h>

#include <atomic>
#include <functional>
#include <string>

#include "net/event_loop.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/rpc/forward.h"

namespace expertd {

// Thread-safe.
class RequestPath {
 public:
  struct Caller {
    static Caller Of(const grpc::ServerContext& context);

    std::string peer;  // The connection's address.
    Clock::time_point deadline;
  };

  // Without success, only the outcome means anything.
  using Respond = std::function<void(const DecodedForward&, const Outcome&)>;

  // The last three must outlive the path.
  RequestPath(v1::DescribeResponse model, Engine& engine, BufferPool& pool, Metrics& metrics);

  const v1::DescribeResponse& model() const { return model_; }
  // The size is known only after the load. Call it before the engine opens.
  void SetWeightBytes(std::int64_t bytes) { weight_bytes_ = bytes; }
  absl::StatusOr<v1::DescribeResponse> Describe() const;
  absl::Status Availability() const { return engine_.Availability(); }

  // Calls `respond` exactly once, on any thread. `caller` and `cancelled` must last until then.
  void Run(EventLoop& loop, const Caller& caller, const v1::ForwardRequest& header,
           const Payloads& payloads, const std::atomic<bool>& cancelled, Respond respond);

  // Counts a request that could not be given to Run.
  void CountUnreadable(const absl::Status& status);

 private:
  struct Exchange;

  absl::Status Decode(const v1::ForwardRequest& header, const Payloads& payloads,
                      Exchange& exchange);
  void Answer(Exchange& exchange, const Outcome& outcome);

  const v1::DescribeResponse model_;
  std::atomic<std::int64_t> weight_bytes_ = 0;
  Engine& engine_;
  BufferPool& pool_;
  Metrics& metrics_;
};

}  // namespace expertd
