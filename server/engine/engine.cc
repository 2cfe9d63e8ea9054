#include "server/engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/polling.h"
#include "base/status.h"

namespace expertd {
namespace {

void Answer(std::vector<Job>& ended) {
  for (const Job& job : ended) job.done(job.outcome);
  ended.clear();
}

}  // namespace

// The device thread's own state.
class Engine::DeviceLoop {
 public:
  explicit DeviceLoop(Engine& engine) : engine_(engine), backend_(engine.backend_) {}

  // Returns when the engine is drained or lost, or with the device's error.
  absl::Status Run() {
    while (!batches_.empty() || !ended_.empty() || AwaitWork()) {
      const absl::Status started = ShouldStart() ? StartNext() : absl::OkStatus();
      Answer(ended_);  // The last batch's replies go out while this one runs.
      EXPERTD_RETURN_IF_ERROR(started);
      if (engine_.state_ == State::kLost) break;
      if (batches_.empty()) continue;
      EXPERTD_ASSIGN_OR_RETURN(progress_, backend_.Poll());
      if (progress_ == Progress::kDone) {
        CompleteOldest();
      } else {
        std::this_thread::yield();
      }
    }
    return absl::OkStatus();
  }

 private:
  // False if no more will come.
  bool AwaitWork() {
    const Clock::time_point end = Clock::now() + kPollingTime;
    while (engine_.options_.polls && Clock::now() < end) {
      if (HasWork()) return true;
      std::this_thread::yield();
    }
    MutexLock lock(engine_.mutex_);
    while (!HasWork()) {
      const bool waiting = engine_.waiting_ > 0;
      if (!waiting && engine_.state_ != State::kServing) return false;
      lock.WaitUntil(engine_.work_came_,
                     waiting ? engine_.ready_at_.load() : Clock::time_point::max());
    }
    return true;
  }

  bool HasWork() const { return engine_.waiting_ > 0 && Clock::now() >= engine_.ready_at_.load(); }

  // A batch that is queued behind a running one cannot take in the requests that arrive while it
  // waits. So it is queued early only if it is full already.
  bool ShouldStart() const {
    if (!HasWork()) return false;
    return batches_.empty() || (batches_.size() == 1 && backend_.asynchronous() &&
                                (progress_ == Progress::kCopyingOut || engine_.has_full_batch_));
  }

  absl::Status StartNext() {
    {
      const MutexLock lock(engine_.mutex_);
      Work work = engine_.batcher_.Take(Clock::now(), ended_);
      engine_.shedder_.Observe(ended_, work.started);
      engine_.Publish();
      if (work.batch.segments.empty()) return absl::OkStatus();
      batches_.push_back(work.batch);
      engine_.running_.push_back(std::move(work));
    }
    return backend_.Start(batches_.back());
  }

  void CompleteOldest() {
    const Clock::time_point now = Clock::now();
    {
      const MutexLock lock(engine_.mutex_);
      if (engine_.state_ == State::kLost) return;
      Work& work = engine_.running_.front();
      last_done_ = std::max(last_done_, work.started);
      engine_.batcher_.Complete(std::move(work), now, ended_);
      engine_.running_.pop_front();
      ++engine_.batches_done_;
      engine_.Publish();
    }
    engine_.options_.on_batch(
        {batches_.front(), now - std::exchange(last_done_, now), backend_.rows_of_expert()});
    batches_.pop_front();
  }

  Engine& engine_;
  Backend& backend_;
  // Copies of the running batches, which stay whole if the watchdog takes their requests away.
  std::deque<Batch> batches_;
  Progress progress_ = Progress::kDone;
  Clock::time_point last_done_;
  std::vector<Job> ended_;
};

Engine::Engine(Backend& backend, Options options)
    : backend_(backend), options_(std::move(options)), batcher_(options_.batching) {}

Engine::~Engine() { Drain(); }

void Engine::Open() {
  const MutexLock lock(mutex_);
  state_ = State::kServing;
  finished_ = false;
  device_thread_ = std::jthread([this] {
    if (const absl::Status status = DeviceLoop(*this).Run(); !status.ok()) return Fail(status);
    if (state_ != State::kLost) Finish();
  });
  watchdog_ = std::jthread(&Engine::Watch, this);
}

void Engine::Drain() {
  MutexLock lock(mutex_);
  if (state_ != State::kLost) state_ = State::kDraining;
  work_came_.notify_one();
  while (!finished_) lock.Wait(finished_changed_);
}

absl::Status Engine::Availability() const {
  switch (state()) {
    case State::kLoading:
      return absl::UnavailableError("the server is loading its weights");
    case State::kServing:
      return absl::OkStatus();
    case State::kDraining:
      return absl::UnavailableError("the server is draining");
    case State::kLost:
      break;
  }
  return loss_;
}

void Engine::Submit(const Request& request, Done done) {
  Job job = {.request = request, .done = std::move(done)};
  Outcome& outcome = job.outcome;
  MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  outcome.status = Availability();
  const bool has_work = request.whole.tokens > 0;
  if (outcome.status.ok() && has_work) outcome.status = shedder_.Admit(job, batcher_, now);
  if (!outcome.status.ok() || !has_work) {
    lock.Unlock();
    return job.done(outcome);
  }
  batcher_.Add(std::move(job), now);
  Publish();
  lock.Unlock();
  work_came_.notify_one();
}

void Engine::Publish() {
  has_full_batch_ = batcher_.HasFullBatch();
  ready_at_ = batcher_.ready_at();
  waiting_ = batcher_.waiting();
}

void Engine::Watch() {
  // It counts checks and not time, so that a pause of the whole process is not taken for a hang.
  constexpr int kChecks = 8;
  MutexLock lock(mutex_);
  for (int checks_without_progress = 0; checks_without_progress < kChecks;) {
    const bool was_running = !running_.empty();
    const std::int64_t done_before = batches_done_;
    const Clock::time_point next = After(Clock::now(), options_.batch_timeout / kChecks);
    while (!finished_ && Clock::now() < next) lock.WaitUntil(finished_changed_, next);
    if (finished_) return;
    const bool stuck = was_running && batches_done_ == done_before;
    checks_without_progress = stuck ? checks_without_progress + 1 : 0;
  }
  lock.Unlock();
  Fail(absl::InternalError(
      absl::StrCat("a batch did not end within ", Seconds(options_.batch_timeout), " s")));
}

void Engine::Fail(const absl::Status& error) {
  std::vector<Job> jobs;
  {
    const MutexLock lock(mutex_);
    if (state_ == State::kLost) return;
    loss_ = absl::InternalError(absl::StrCat("the device is lost: ", error.message()));
    state_ = State::kLost;
    for (Work& work : running_) batcher_.Complete(std::move(work), Clock::now(), jobs);
    running_.clear();
    batcher_.Clear(jobs);
    Publish();
  }
  work_came_.notify_one();
  options_.on_device_lost();
  for (Job& job : jobs) job.outcome.status = loss_;
  Answer(jobs);
  Finish();
}

void Engine::Finish() {
  const MutexLock lock(mutex_);
  finished_ = true;
  finished_changed_.notify_all();
}

}  // namespace expertd
