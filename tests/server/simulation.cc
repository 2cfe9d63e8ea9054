#include "tests/server/simulation.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <queue>
#include <random>
#include <tuple>
#include <utility>

#include "server/engine/batcher.h"

namespace expertd::simulation {
namespace {

constexpr int kExperts = 128;
constexpr int kTopK = 8;
constexpr BatchBudget kBudget = {.tokens = 4096, .slots = 4096 * kTopK};
constexpr int kPieceTokens = 256;
constexpr double kPieceMicros = 100;     // To send one.
constexpr double kTransportMicros = 60;  // There and back.
constexpr double kReplyMicros = 5;       // A batch's replies leave one after another.

Clock::time_point At(double us) {
  return Clock::time_point(std::chrono::nanoseconds(std::llround(us * 1000)));
}

double ExpertsTouched(int tokens) {
  return kExperts * (1 - std::pow(1 - static_cast<double>(kTopK) / kExperts, tokens));
}

double P99(std::vector<double>& values) {
  if (values.empty()) return 0;
  const auto nth = values.begin() + std::ssize(values) * 99 / 100;
  std::ranges::nth_element(values, nth);
  return *nth;
}

struct Samples {
  double tokens = 0;
  std::vector<double> calls_us;
  std::vector<double> walks_us;

  Figures Summarize(double seconds) {
    return {.tokens_per_second = tokens / seconds,
            .p99_us = P99(calls_us),
            .max_us = calls_us.empty() ? 0 : std::ranges::max(calls_us),
            .walk_p99_us = P99(walks_us)};
  }
};

class Simulation {
 public:
  Simulation(const Scenario& scenario, Policy policy)
      : scenario_(scenario), end_us_(scenario.seconds * 1e6), samples_(scenario.groups.size()) {
    std::vector<std::vector<int>> held(scenario.devices);
    for (int layer = 0; layer < kLayers; ++layer) held[DeviceOf(layer)].push_back(layer);
    for (const std::vector<int>& layers : held) {
      devices_.push_back({Batcher({.budget = kBudget, .layers = layers, .policy = policy})});
    }
    for (int group = 0; group < std::ssize(scenario.groups); ++group) {
      for (int i = 0; i < scenario.groups[group].count; ++i) AddCaller(group, i);
    }
  }

  Result Run() {
    while (!events_.empty() && events_.top().us < end_us_) {
      const Event event = events_.top();
      events_.pop();
      now_us_ = event.us;
      (this->*event.handler)(event.subject);
    }
    const double seconds = scenario_.seconds * (1 - kWarmUp);
    Result result = {.all = all_.Summarize(seconds)};
    for (Samples& samples : samples_) result.groups.push_back(samples.Summarize(seconds));
    return result;
  }

 private:
  static constexpr double kWarmUp = 0.2;
  using Handler = void (Simulation::*)(int);

  struct Event {
    double us;
    int order;
    Handler handler;
    int subject;

    bool operator<(const Event& other) const {
      return std::tie(us, order) > std::tie(other.us, other.order);
    }
  };

  // One call at a time: a closed loop, a single walk or a single call.
  struct Chain {
    int group = 0;
    int layer = 0;
    double began_us = 0;
    double sent_us = 0;
    int tokens_to_send = 0;
    int pieces_unanswered = 0;
  };

  // Begins chains at Poisson times. It has its own generator, so every policy sees the same times.
  struct Source {
    int group;
    int layer;
    std::mt19937 random;
  };

  struct Device {
    Batcher batcher;
    std::deque<Work> running;
    double free_at_us = 0;
  };

  // The standard distributions differ between libraries.
  static double Uniform(std::mt19937& random) {
    return (static_cast<double>(random()) + 0.5) / 0x1p32;
  }
  static int AnyLayer(std::mt19937& random) { return static_cast<int>(random() % kLayers); }

  int DeviceOf(int layer) const { return layer * scenario_.devices / kLayers; }

  void After(double us, Handler handler, int subject) {
    events_.push({now_us_ + us, events_made_++, handler, subject});
  }

  void AddCaller(int group, int index) {
    const Callers& callers = scenario_.groups[group];
    int layer = callers.layers[index % callers.layers.size()];
    if (callers.habit == Habit::kWalk || callers.habit == Habit::kStep) layer = AnyLayer(random_);
    if (callers.habit == Habit::kWalk || callers.habit == Habit::kStay) {
      BeginChain(group, layer, Uniform(random_) * callers.pause_us);
    } else {
      sources_.push_back({group, layer, std::mt19937(random_())});
      ScheduleArrival(static_cast<int>(sources_.size()) - 1);
    }
  }

  void BeginChain(int group, int layer, double delay_us) {
    After(delay_us, &Simulation::Call, static_cast<int>(chains_.size()));
    chains_.push_back({.group = group, .layer = layer, .began_us = now_us_});
  }

  void ScheduleArrival(int id) {
    const Callers& callers = scenario_.groups[sources_[id].group];
    const int calls = callers.habit == Habit::kWholeWalks ? kLayers : 1;
    const double mean_us = calls * BatchMicros(callers.tokens) * callers.count / callers.load;
    After(-mean_us * std::log(Uniform(sources_[id].random)), &Simulation::Arrive, id);
  }

  void Arrive(int id) {
    Source& source = sources_[id];
    const Habit habit = scenario_.groups[source.group].habit;
    if (habit == Habit::kRandomCalls) source.layer = AnyLayer(source.random);
    if (habit == Habit::kStep) source.layer = (source.layer + 1) % kLayers;
    BeginChain(source.group, source.layer, 0);
    ScheduleArrival(id);
  }

  void Call(int id) {
    Chain& chain = chains_[id];
    chain.sent_us = now_us_;
    chain.tokens_to_send = scenario_.groups[chain.group].tokens;
    SendPiece(id);
  }

  void SendPiece(int id) {
    Chain& chain = chains_[id];
    const Callers& callers = scenario_.groups[chain.group];
    const int tokens = std::min(chain.tokens_to_send, callers.cut ? kPieceTokens : callers.tokens);
    chain.tokens_to_send -= tokens;
    ++chain.pieces_unanswered;
    if (chain.tokens_to_send > 0) After(kPieceMicros, &Simulation::SendPiece, id);
    const Request request = {.kind = {.layer = chain.layer, .top_k = kTopK},
                             .whole = {.tokens = tokens},
                             .call_tokens = callers.tokens};
    const int device = DeviceOf(chain.layer);
    devices_[device].batcher.Add(
        {.request = request, .done = [this, id](const Outcome&) { Reply(id); }}, At(now_us_));
    Dispatch(device);
  }

  void Dispatch(int id) {
    auto& [batcher, running, free_at_us] = devices_[id];
    while (running.empty() ? !batcher.empty() : running.size() == 1 && batcher.HasFullBatch()) {
      running.push_back(batcher.Take(At(now_us_), ended_));
      free_at_us = std::max(free_at_us, now_us_) + BatchMicros(running.back().batch.tokens());
      After(free_at_us - now_us_, &Simulation::FinishBatch, id);
    }
  }

  void FinishBatch(int id) {
    Device& device = devices_[id];
    device.batcher.Complete(std::move(device.running.front()), At(now_us_), ended_);
    device.running.pop_front();
    reply_us_ = kTransportMicros;
    for (const Job& job : ended_) job.done(job.outcome);
    ended_.clear();
    Dispatch(id);
  }

  void Reply(int id) {
    reply_us_ += kReplyMicros;
    Chain& chain = chains_[id];
    if (--chain.pieces_unanswered > 0 || chain.tokens_to_send > 0) return;
    const Callers& callers = scenario_.groups[chain.group];
    const bool walk_ends = callers.habit == Habit::kWholeWalks && chain.layer == kLayers - 1;
    if (now_us_ >= kWarmUp * end_us_) {
      for (Samples* samples : {&all_, &samples_[chain.group]}) {
        samples->tokens += callers.tokens;
        samples->calls_us.push_back(now_us_ + reply_us_ - chain.sent_us);
        if (walk_ends) samples->walks_us.push_back(now_us_ + reply_us_ - chain.began_us);
      }
    }
    const bool walks = callers.habit == Habit::kWalk || callers.habit == Habit::kWholeWalks;
    if (walk_ends || (!walks && callers.habit != Habit::kStay)) return;
    if (walks) chain.layer = (chain.layer + 1) % kLayers;
    After(reply_us_ + callers.pause_us * (0.9 + 0.2 * Uniform(random_)), &Simulation::Call, id);
  }

  const Scenario& scenario_;
  const double end_us_;
  std::mt19937 random_{scenario_.seed};
  double now_us_ = 0;
  double reply_us_ = 0;  // From the end of a batch until its latest reply arrives.
  int events_made_ = 0;
  std::priority_queue<Event> events_;
  std::deque<Device> devices_;
  std::vector<Source> sources_;
  std::vector<Chain> chains_;
  std::vector<Job> ended_;
  Samples all_;
  std::vector<Samples> samples_;
};

}  // namespace

// Through 50, 180, 410, 500 and 750 us at T = 1, 8, 64, 512 and 4096. Up to 64 tokens the time
// follows the experts touched, and from there the tokens.
double BatchMicros(int tokens) {
  const auto touched = [tokens](int from, int to) {
    return (ExpertsTouched(tokens) - ExpertsTouched(from)) /
           (ExpertsTouched(to) - ExpertsTouched(from));
  };
  if (tokens <= 8) return std::lerp(50.0, 180.0, touched(1, 8));
  if (tokens <= 64) return std::lerp(180.0, 410.0, touched(8, 64));
  if (tokens <= 512) return std::lerp(410.0, 500.0, (tokens - 64.0) / (512 - 64));
  return std::lerp(500.0, 750.0, (tokens - 512.0) / (4096 - 512));
}

Result Simulate(const Scenario& scenario, Policy policy) {
  return Simulation(scenario, policy).Run();
}

}  // namespace expertd::simulation
