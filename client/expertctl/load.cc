#include "client/expertctl/load.h"

#include <sys/prctl.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <deque>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "client/expertctl/commands.h"
#include "client/expertctl/load_inputs.h"

namespace expertd {
namespace {

// An open-loop caller with this many calls out waits, and its later calls count as late.
constexpr std::size_t kMostCallsOut = 256;

// What the callers share.
struct Run {
  const LoadPlan& plan;
  const LoadInputs& inputs;
  std::vector<int> layers;
  Clock::time_point start = {};  // Of the measurement, after the warm-up.
  std::atomic<Clock::time_point> end = {};
  std::atomic<std::int64_t> tokens_done = 0;
  std::atomic<std::int64_t> failures = 0;
};

class Caller {
 public:
  Caller(Run& run, const ClientOptions& connection, int number)
      : run_(run),
        client_(connection),
        tokens_(run.plan.tokens[number % run.plan.tokens.size()]),
        random_(number),
        step_(random_() % run.layers.size()),
        output_(NewOutput()) {}

  int tokens() const { return tokens_; }
  const LoadTally& tally() const { return tally_; }

  // Connects, and shows up a plan that cannot work. Another load may be keeping the server busy.
  Status Probe() {
    const Status status = client_.Forward(run_.inputs.CallOf(NextPick(), output_.bytes()));
    return status.code == StatusCode::kDeadlineExceeded ? Status() : status;
  }

  void Work() {
    prctl(PR_SET_TIMERSLACK, 1);  // Or each sleep would be up to 50 µs late.
    if (run_.plan.rate > 0) {
      RunOpenLoop();
    } else {
      RunClosedLoop();
    }
  }

 private:
  struct Sent {
    Clock::time_point due;
    Clock::time_point sent;
    LoadInputs::Pick pick;
    LoadBuffer output;
    PendingCall call;
  };

  LoadBuffer NewOutput() const {
    return {static_cast<std::size_t>(run_.inputs.OutputBytes(tokens_)), run_.plan.shared_buffers};
  }

  LoadInputs::Pick NextPick() {
    return {.layer = run_.layers[step_++ % run_.layers.size()],
            .first_row = static_cast<int>(random_() % LoadInputs::kDistinctRows),
            .tokens = tokens_};
  }

  void RunClosedLoop() {
    while (Clock::now() < run_.end.load()) {
      const LoadInputs::Pick pick = NextPick();
      const ForwardCall call = run_.inputs.CallOf(pick, output_.bytes());
      ForwardStats stats;
      const Clock::time_point due = Clock::now();
      const Status status = client_.Forward(call, &stats);
      const Clock::time_point end = Clock::now();
      Record(due, end, status.ok() ? run_.inputs.Check(pick, output_.bytes()) : status, stats);
      std::this_thread::sleep_for(run_.plan.pause);
    }
  }

  void RunOpenLoop() {
    std::exponential_distribution<double> gap(run_.plan.rate / run_.plan.callers);
    std::deque<Sent> out;
    std::vector<LoadBuffer> spare_outputs;
    const auto collect_oldest = [&] {
      Sent& oldest = out.front();
      ForwardStats stats;
      const Status status = oldest.call.Wait(&stats);
      Record(oldest.due,
             After(oldest.sent, std::chrono::duration<double>(stats.round_trip_seconds)),
             status.ok() ? run_.inputs.Check(oldest.pick, oldest.output.bytes()) : status, stats);
      spare_outputs.push_back(std::move(oldest.output));
      out.pop_front();
    };
    for (Clock::time_point due = Clock::now(); true;) {
      due = After(due, std::chrono::duration<double>(gap(random_)));
      if (std::max(due, Clock::now()) >= run_.end.load()) break;
      while (!out.empty() && (out.front().call.Done() || out.size() >= kMostCallsOut)) {
        collect_oldest();
      }
      if (spare_outputs.empty()) spare_outputs.push_back(NewOutput());
      Sent& next = out.emplace_back(
          Sent{.due = due, .pick = NextPick(), .output = std::move(spare_outputs.back())});
      spare_outputs.pop_back();
      std::this_thread::sleep_until(due);
      next.sent = Clock::now();
      next.call = client_.Submit(run_.inputs.CallOf(next.pick, next.output.bytes()));
    }
    while (!out.empty()) collect_oldest();
  }

  void Record(Clock::time_point due, Clock::time_point end, const Status& status,
              const ForwardStats& stats) {
    tally_.retries += stats.retries;
    if (!status.ok()) {
      ++run_.failures;
      tally_.failures[status.code] = {tally_.failures[status.code].count + 1, status};
      return;
    }
    run_.tokens_done += tokens_;
    if (end < run_.start) return;
    if (end < run_.end.load()) tally_.tokens += tokens_;
    tally_.samples.push_back({.latency = static_cast<float>(Seconds(end - due)),
                              .queue = static_cast<float>(stats.queue_seconds),
                              .compute = static_cast<float>(stats.compute_seconds),
                              .batch_tokens = static_cast<float>(stats.batch_tokens)});
  }

  Run& run_;
  Client client_;
  int tokens_;
  std::mt19937 random_;
  std::size_t step_;
  LoadBuffer output_;
  LoadTally tally_;
};

volatile std::sig_atomic_t interrupted = 0;

// Returns at the end of the run, which the first Ctrl-C brings forward.
void ShowProgress(Run& run, Clock::time_point began, std::ostream& progress) {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
  std::int64_t tokens_before = 0;
  for (int tenths = 1; true; ++tenths) {
    const Clock::time_point time = began + tenths * std::chrono::milliseconds(100);
    if (interrupted != 0) run.end = Clock::now();
    if (time >= run.end.load()) return;
    std::this_thread::sleep_until(time);
    if (tenths % 10 != 0) continue;
    const std::int64_t tokens = run.tokens_done;
    progress << absl::StrFormat("%4d s: %d tokens/s, %d calls failed\n", tenths / 10,
                                tokens - std::exchange(tokens_before, tokens), run.failures.load());
  }
}

}  // namespace

absl::StatusOr<LoadResult> RunLoad(const ClientOptions& connection, const LoadPlan& plan,
                                   std::ostream& progress) {
  const Client client(connection);
  ModelInfo model;
  EXPERTD_RETURN_IF_ERROR(FromServer(client.Describe(model)));
  LoadInputs inputs(model, plan.dtype, std::ranges::max(plan.tokens), plan.shared_buffers);
  Run run = {plan, inputs,
             plan.walk ? model.layers : std::vector{plan.layer.value_or(model.layers.front())}};
  for (const int layer : run.layers) {
    if (plan.check) EXPERTD_RETURN_IF_ERROR(FromServer(inputs.Learn(client, layer)));
  }
  std::deque<Caller> callers;
  for (int number = 0; number < plan.callers; ++number) {
    EXPERTD_RETURN_IF_ERROR(FromServer(callers.emplace_back(run, connection, number).Probe()));
  }

  const Clock::time_point began = Clock::now();
  run.start = began + plan.warmup;
  run.end = run.start + plan.duration;
  {
    std::vector<std::jthread> threads;
    threads.reserve(callers.size());
    for (Caller& caller : callers) threads.emplace_back(&Caller::Work, &caller);
    ShowProgress(run, began, progress);
  }
  LoadResult result = {.seconds = Seconds(run.end.load() - run.start)};
  for (const Caller& caller : callers) result.tallies[caller.tokens()].Add(caller.tally());
  return result;
}

}  // namespace expertd
