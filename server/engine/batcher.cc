#include "server/engine/batcher.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace expertd {
namespace {

// After this many large batches with no small request between, small callers count as gone.
constexpr int kQuietBatches = 8;

// Of an even share. At 1, the bands could lift each other without end.
constexpr double kUnderserved = 0.8;
// A batch stops growing this part of its time short of a deadline in it, since forecasts err.
constexpr double kMargin = 0.25;
// Far above any real call. It keeps sums of time from overflowing on a caller's word.
constexpr std::int64_t kMostTokensForeseen = 1 << 24;

bool IsLarge(const Request& request) { return request.tokens_of_call() > Batcher::kMaxSmallTokens; }

std::int64_t SlotsOf(const Batch& batch) { return std::int64_t{batch.tokens()} * batch.kind.top_k; }

absl::Status CheckStillWanted(const Job& job, Clock::time_point now, Clock::time_point batch_end) {
  const Request& request = job.request;
  if (now >= request.deadline) {
    return absl::DeadlineExceededError("the deadline passed in the queue");
  }
  if (request.cancelled != nullptr && *request.cancelled) {
    return absl::CancelledError("the caller cancelled the request");
  }
  if (batch_end > request.deadline && !job.runs_even_if_late) {
    return absl::DeadlineExceededError(
        "the server is overloaded: the call's batch would end after its deadline");
  }
  return absl::OkStatus();
}

// Time counts as compute while any segment runs, and else as queueing, so none counts twice.
void UpdateTimes(Job& job, Clock::time_point now) {
  if (now <= job.timed_until) return;
  Clock::duration& time =
      job.segments_running > 0 ? job.outcome.compute_time : job.outcome.queue_time;
  time += now - std::exchange(job.timed_until, now);
}

}  // namespace

Batcher::Batcher(Options options)
    : options_(std::move(options)),
      small_(options_.layers.size()),
      large_(options_.layers.size()),
      small_traffic_(static_cast<int>(options_.layers.size())) {}

Batcher::Forecast Batcher::Foresee(const Request& request, Clock::time_point now) const {
  const bool large = IsLarge(request);
  const SizeClass& own = large ? large_ : small_;
  const SizeClass& other = large ? small_ : large_;
  const Queue& queue = own.queues[PlaceOf(request.kind.layer)];
  const std::int64_t tokens = std::min(request.tokens_of_call(), kMostTokensForeseen);
  const Clock::duration run = std::max(
      TimeFor(queue.slots + tokens * request.kind.top_k) - queue.time, Clock::duration::zero());
  const Clock::duration running = std::max(busy_until_, now) - now;
  // The two size classes have the device by turns.
  const Clock::duration of_other_class = std::min(other.time, own.time + run);

  const auto bands = std::ranges::count_if(band_costs_, [](auto cost) { return cost.count() > 0; });
  const Clock::duration band_cost = band_costs_[SizeBandOf(tokens)];
  return {.wait = running + own.time + of_other_class,
          .run = run,
          .band_is_underserved = bands * band_cost < kUnderserved * (own.time + other.time)};
}

void Batcher::Add(Job job, Clock::time_point now) {
  const int place = PlaceOf(job.request.kind.layer);
  const bool large = IsLarge(job.request);
  if (!large) {
    small_traffic_.RecordArrival(place);
    small_expected_for_ = kQuietBatches;
  }
  SizeClass& size_class = large ? large_ : small_;
  Queue& queue = size_class.queues[place];
  job.waiting_since = job.timed_until = now;
  SetTokensLeft(job, job.request.whole.tokens, size_class, queue);
  // At an idle device, a first piece waits for the others. A whole call or a full batch ends that.
  if (idle()) ready_at_ = now + pieces_batch_time_ / 2;
  if (queue.tokens >= job.request.call_tokens || size_class.full_queues > 0) ready_at_ = {};
  if (queue.jobs.empty()) size_class.waiting_since[place] = now;
  queue.jobs.push_back(std::move(job));
  ++size_class.jobs;
}

Work Batcher::Take(Clock::time_point now, std::vector<Job>& ended) {
  Work work = {.started = now};
  while (work.jobs.empty() && !empty()) {
    const bool large = LargeGoNext();
    SizeClass& size_class = large ? large_ : small_;
    const Policy policy = large ? Policy::kOldestFirst : options_.policy;
    const int place = ChoosePlace(policy, size_class.waiting_since, small_traffic_.traffic(), now);
    work.batch.kind = size_class.queues[place].jobs.front().request.kind;
    Fill(work, size_class, place, ended);
    if (large && !work.jobs.empty()) {
      large_held_for_ = {};
      if (small_expected_for_ > 0) --small_expected_for_;
      Fill(work, small_, place, ended);  // They would wait for this batch anyway.
    }
  }
  work.foreseen_time = batch_times_.Predict(SlotsOf(work.batch));
  time_taken_ += work.foreseen_time;
  busy_until_ = std::max(busy_until_, now) + work.foreseen_time;
  return work;
}

void Batcher::Complete(Work work, Clock::time_point now, std::vector<Job>& ended) {
  if (work.jobs.empty()) return;
  // A batch that was taken early had the device only once the one before it was done.
  const Clock::duration time = now - std::max(work.started, last_completed_);
  last_completed_ = now;
  time_taken_ -= work.foreseen_time;
  busy_until_ = now + time_taken_;
  batch_times_.Record(SlotsOf(work.batch), time, now);
  const int place = PlaceOf(work.batch.kind.layer);
  if (work.jobs.front()->request.call_tokens > 0) pieces_batch_time_ = time;
  if (IsLarge(work.jobs.front()->request)) {
    large_batch_time_ = time;
  } else {
    if (large_.jobs > 0) large_held_for_ += time;
    small_traffic_.RecordBatch(place, time, now);
  }

  const int batch_tokens = work.batch.tokens();
  for (const JobRef job : work.jobs) {
    UpdateTimes(*job, now);
    --job->segments_running;
    job->outcome.batch_tokens = std::max(job->outcome.batch_tokens, batch_tokens);
    if (job->tokens_left == 0) EndIfIdle(job, ended);
  }
}

void Batcher::Clear(std::vector<Job>& ended) {
  for (SizeClass* size_class : {&small_, &large_}) {
    for (Queue& queue : size_class->queues) {
      std::ranges::move(queue.jobs, std::back_inserter(ended));
    }
    *size_class = SizeClass(options_.layers.size());
  }
  band_costs_ = {};
}

int Batcher::PlaceOf(int layer) const {
  const std::vector<int>& layers = options_.layers;
  return static_cast<int>(std::ranges::lower_bound(layers, layer) - layers.begin());
}

bool Batcher::LargeGoNext() const {
  return large_.jobs > 0 && (small_.jobs == 0 || large_held_for_ > large_batch_time_);
}

Clock::duration Batcher::TimeFor(std::int64_t slots) const {
  const int full = options_.budget.slots;
  const Clock::duration of_rest = batch_times_.Predict(slots % full);
  return slots < full ? of_rest : of_rest + slots / full * batch_times_.Predict(full);
}

Clock::time_point Batcher::EndOf(const Work& work, std::int64_t slots) const {
  return std::max(busy_until_, work.started) +
         batch_times_.Predict(std::min<std::int64_t>(slots, options_.budget.slots));
}

void Batcher::Fill(Work& work, SizeClass& size_class, int place, std::vector<Job>& ended) {
  Queue& queue = size_class.queues[place];
  const int limit = options_.budget.TokensAt(work.batch.kind.top_k);
  int room = limit - work.batch.tokens();
  const std::size_t most = work.jobs.size() + std::min<std::size_t>(queue.jobs.size(), room);
  work.jobs.reserve(most);
  work.batch.segments.reserve(most);

  for (JobRef next = queue.jobs.begin(); room > 0 && next != queue.jobs.end();) {
    const JobRef job = next++;
    const Request& request = job->request;
    const int tokens = std::min(job->tokens_left, limit);
    const Clock::time_point end =
        EndOf(work, std::int64_t{limit - room + tokens} * work.batch.kind.top_k);
    job->outcome.status = CheckStillWanted(*job, work.started, end);
    const bool wanted = job->outcome.status.ok();
    const bool endangers = After(end, kMargin * (end - work.started)) > work.deadline;
    if (wanted && (request.kind != work.batch.kind || tokens > room || endangers)) continue;

    UpdateTimes(*job, work.started);
    if (wanted) {
      const int first = request.whole.tokens - job->tokens_left;
      work.batch.segments.push_back(request.whole.Slice(first, tokens));
      work.jobs.push_back(job);
      if (!job->runs_even_if_late) work.deadline = std::min(work.deadline, request.deadline);
      ++job->segments_running;
      room -= tokens;
    }
    SetTokensLeft(*job, wanted ? job->tokens_left - tokens : 0, size_class, queue);
    if (job->tokens_left > 0) {  // It filled the batch, so the loop will not meet it again.
      job->waiting_since = work.started;
      queue.jobs.splice(queue.jobs.end(), queue.jobs, job);
    } else {
      leaving_.splice(leaving_.end(), queue.jobs, job);
      --size_class.jobs;
      EndIfIdle(job, ended);
    }
  }
  size_class.waiting_since[place] =
      queue.jobs.empty() ? kNoneWaiting : queue.jobs.front().waiting_since;
}

void Batcher::SetTokensLeft(Job& job, int tokens, SizeClass& size_class, Queue& queue) {
  const auto is_full = [&] {
    return queue.tokens >= options_.budget.tokens || queue.slots >= options_.budget.slots;
  };
  const std::int64_t change = tokens - std::exchange(job.tokens_left, tokens);
  if (is_full()) --size_class.full_queues;
  queue.tokens += change;
  queue.slots += change * job.request.kind.top_k;
  if (is_full()) ++size_class.full_queues;

  const Clock::duration time = TimeFor(queue.slots);
  size_class.time += time - std::exchange(queue.time, time);
  const Clock::duration cost = tokens == 0 ? Clock::duration::zero() : time / queue.tokens * tokens;
  band_costs_[SizeBandOf(job.request.tokens_of_call())] += cost - std::exchange(job.cost, cost);
}

void Batcher::EndIfIdle(JobRef job, std::vector<Job>& ended) {
  if (job->segments_running > 0) return;
  ended.push_back(std::move(*job));
  leaving_.erase(job);
}

}  // namespace expertd
