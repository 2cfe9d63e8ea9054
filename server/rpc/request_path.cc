#include "server/rpc/request_path.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

// Moving this much keeps a thread busy for long enough to be worth waking another.
constexpr std::int64_t kBytesWorthAThread = 512 << 10;
// A call's other pieces arrive at about the same time, each on a connection of its own.
constexpr int kThreadsForAPiece = 4;

}  // namespace

struct RequestPath::Exchange {
  const Caller& caller;
  Respond respond;
  Clock::time_point arrival = Clock::now();
  EventLoop::Demand demand = {};
  DecodedForward forward = {};
};

RequestPath::Caller RequestPath::Caller::Of(const grpc::ServerContext& context) {
  return {context.peer(),
          After(Clock::now(), context.deadline() - std::chrono::system_clock::now())};
}

RequestPath::RequestPath(v1::DescribeResponse model, Engine& engine, BufferPool& pool,
                         Metrics& metrics)
    : model_(std::move(model)), engine_(engine), pool_(pool), metrics_(metrics) {}

absl::StatusOr<v1::DescribeResponse> RequestPath::Describe() const {
  EXPERTD_RETURN_IF_ERROR(Availability());
  v1::DescribeResponse description = model_;
  description.set_weight_bytes(weight_bytes_);
  return description;
}

void RequestPath::Run(EventLoop& loop, const Caller& caller, const v1::ForwardRequest& header,
                      const Payloads& payloads, const std::atomic<bool>& cancelled,
                      Respond respond) {
  const auto exchange = std::make_shared<Exchange>(caller, std::move(respond));
  const bool large =
      payloads.SizeOf(v1::ForwardRequest::kHiddenStatesFieldNumber) >= kBytesWorthAThread;
  const int threads = header.call_tokens() > 0 ? kThreadsForAPiece : large ? 2 : 1;
  exchange->demand = loop.Need(threads);
  if (const absl::Status status = Decode(header, payloads, *exchange); !status.ok()) {
    return Answer(*exchange, {.status = status});
  }
  exchange->forward.request.cancelled = &cancelled;
  engine_.Submit(
      exchange->forward.request, [this, &loop, exchange, threads](const Outcome& outcome) {
        // The device thread sends a lone small reply itself, which spares a hand-over. Anything
        // more would keep it from the next batch.
        if (threads == 1 && outcome.batch_tokens <= exchange->forward.request.whole.tokens) {
          exchange->demand.reset();  // The caller's next request must not seem to overlap this one.
          return Answer(*exchange, outcome);
        }
        loop.Post([this, exchange, outcome] { Answer(*exchange, outcome); });
      });
}

absl::Status RequestPath::Decode(const v1::ForwardRequest& header, const Payloads& payloads,
                                 Exchange& exchange) {
  EXPERTD_RETURN_IF_ERROR(engine_.Availability());
  EXPERTD_ASSIGN_OR_RETURN(exchange.forward,
                           DecodeForward(header, payloads, model_, pool_,
                                         std::hash<std::string>()(exchange.caller.peer)));
  Clock::time_point& deadline = exchange.forward.request.deadline;
  deadline = exchange.caller.deadline;
  if (const std::chrono::duration<double> timeout(header.timeout_seconds()); timeout.count() > 0) {
    deadline = std::min(deadline, After(exchange.arrival, timeout));
  }
  return absl::OkStatus();
}

void RequestPath::Answer(Exchange& exchange, const Outcome& outcome) {
  metrics_.RecordCall({.request = exchange.forward.request,
                       .outcome = outcome,
                       .latency = Clock::now() - exchange.arrival,
                       .peer = exchange.caller.peer,
                       .engine = engine_.state()});
  exchange.respond(exchange.forward, outcome);
}

void RequestPath::CountUnreadable(const absl::Status& status) {
  metrics_.RecordCall({.request = {}, .outcome = {.status = status}});
}

}  // namespace expertd
