#include "server/engine/engine.h"

#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

void Answer(std::vector<Job>& ended) {
  for (const Job& job : ended) job.done(job.outcome);
  ended.clear();
}

}  // namespace

Engine::Engine(Backend& backend, Options options)
    : backend_(backend), options_(std::move(options)), batcher_(options_.budget) {}

void Engine::Open() {
  const std::lock_guard lock(mutex_);
  availability_ = absl::OkStatus();
  device_thread_ = std::thread([this] { RunDevice(); });
}

void Engine::Drain() {
  {
    const std::lock_guard lock(mutex_);
    availability_.Update(absl::UnavailableError("the server is draining"));
  }
  wake_.notify_one();
  if (device_thread_.joinable()) device_thread_.join();
}

absl::Status Engine::Availability() const {
  const std::lock_guard lock(mutex_);
  return availability_;
}

void Engine::Submit(const Request& request, Done done) {
  std::unique_lock lock(mutex_);
  if (!availability_.ok() || request.whole.tokens == 0) {
    const Outcome outcome = {.status = availability_};
    lock.unlock();
    return done(outcome);
  }
  batcher_.Add({.request = request, .done = std::move(done)}, Clock::now());
  lock.unlock();
  wake_.notify_one();
}

void Engine::RunDevice() {
  std::vector<Job> ended;
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return !batcher_.empty() || !ended.empty() || !availability_.ok(); });
    Work work = batcher_.Take(Clock::now(), ended);
    if (work.jobs.empty() && ended.empty()) return;
    lock.unlock();

    const bool busy = !work.jobs.empty();
    absl::Status status = busy ? backend_.Start(work.batch) : absl::OkStatus();
    if (busy) options_.on_batch(work.batch);
    Answer(ended);  // The last batch's replies go out while this one runs.
    if (busy && status.ok()) status = backend_.Wait();
    if (!status.ok()) return Fail(status, std::move(work.jobs));

    lock.lock();
    batcher_.Complete(std::move(work), Clock::now(), ended);
  }
}

void Engine::Fail(const absl::Status& error, std::vector<Job> jobs) {
  const absl::Status lost =
      absl::InternalError(absl::StrCat("the device is lost: ", error.message()));
  {
    const std::lock_guard lock(mutex_);
    availability_ = lost;
    batcher_.Clear(jobs);
  }
  options_.on_device_lost();
  for (Job& job : jobs) job.outcome.status = lost;
  Answer(jobs);
}

}  // namespace expertd
