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

int ThreadsFor(const LayerCall& call) {
  if (call.call_tokens > 0) return kThreadsForAPiece;
  return call.hidden_states && call.hidden_states->data.size() >= kBytesWorthAThread ? 2 : 1;
}

}  // namespace

struct RequestPath::Exchange {
  const Caller& caller;
  Respond respond;
  Clock::time_point arrival = Clock::now();
  bool by_shared_memory = false;
  EventLoop::Demand demand = {};
  AdmittedCall call = {};
};

RequestPath::RequestPath(const ServedModel& model, Engine& engine, BufferPool& pool,
                         Metrics& metrics)
    : model_(model), engine_(engine), pool_(pool), metrics_(metrics), unread_(pool, [&metrics] {
        metrics.RecordDroppedReply();
      }) {}

void RequestPath::Run(EventLoop* loop, const Caller& caller, const absl::StatusOr<LayerCall>& call,
                      const std::atomic<bool>& cancelled, Respond respond) {
  const auto exchange = std::make_shared<Exchange>(caller, std::move(respond));
  if (!call.ok()) return Answer(*exchange, {.status = call.status()});
  exchange->by_shared_memory = call->shared_output.has_value();
  const int threads = ThreadsFor(*call);
  if (loop != nullptr) exchange->demand = loop->Need(threads);
  if (const absl::Status status = Prepare(*call, *exchange); !status.ok()) {
    return Answer(*exchange, {.status = status});
  }
  exchange->call.request.cancelled = &cancelled;
  engine_.Submit(exchange->call.request, [this, loop, exchange, threads](const Outcome& outcome) {
    // The device thread sends a lone small reply itself, which spares a hand-over. Anything more
    // would keep it from the next batch.
    const bool is_lone = outcome.batch_tokens <= exchange->call.request.whole.tokens;
    if (loop == nullptr || (threads == 1 && is_lone)) {
      exchange->demand.reset();  // The caller's next request must not seem to overlap this one.
      return Answer(*exchange, outcome);
    }
    loop->Post([this, exchange, outcome] { Answer(*exchange, outcome); });
  });
}

absl::Status RequestPath::Prepare(const LayerCall& call, Exchange& exchange) {
  EXPERTD_RETURN_IF_ERROR(engine_.Availability());
  EXPERTD_ASSIGN_OR_RETURN(
      exchange.call, Admit(call, model_, pool_, std::hash<std::string>()(exchange.caller.peer)));
  Clock::time_point& deadline = exchange.call.request.deadline;
  deadline = exchange.caller.deadline;
  if (const std::chrono::duration<double> timeout(call.timeout_seconds); timeout.count() > 0) {
    deadline = std::min(deadline, After(exchange.arrival, timeout));
  }
  return absl::OkStatus();
}

void RequestPath::Answer(Exchange& exchange, const Outcome& outcome) {
  metrics_.RecordCall({.request = exchange.call.request,
                       .outcome = outcome,
                       .latency = Clock::now() - exchange.arrival,
                       .peer = exchange.caller.peer,
                       .engine = engine_.state(),
                       .by_shared_memory = exchange.by_shared_memory});
  if (AdmittedCall& call = exchange.call; outcome.status.ok() && exchange.caller.hang_up) {
    const Segment& whole = call.request.whole;
    call.buffer = unread_.Watch(std::move(call.buffer), whole.output.BytesOf(whole.tokens),
                                exchange.caller.hang_up);
  }
  exchange.respond(exchange.call, outcome);
}

void RequestPath::CountUnreadable(const absl::Status& status) {
  metrics_.RecordCall({.request = {}, .outcome = {.status = status}});
}

}  // namespace expertd
