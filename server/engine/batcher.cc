#include "server/engine/batcher.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace expertd {
namespace {

absl::Status CheckStillWanted(const Request& request, Clock::time_point now) {
  if (now >= request.deadline)
    return absl::DeadlineExceededError("the deadline passed in the queue");
  if (request.cancelled != nullptr && *request.cancelled) {
    return absl::CancelledError("the caller cancelled the request");
  }
  return absl::OkStatus();
}

}  // namespace

void Batcher::Add(Job job, Clock::time_point now) {
  job.waiting_since = now;
  queues_[job.request.kind.layer].push_back(std::move(job));
}

Work Batcher::Take(Clock::time_point now, std::vector<Job>& ended) {
  Work work = {.started = now};
  while (work.jobs.empty() && !queues_.empty()) {
    const auto oldest = std::ranges::min_element(
        queues_, {}, [](const auto& entry) { return entry.second.front().waiting_since; });
    Fill(work, oldest->second, ended);
    if (oldest->second.empty()) queues_.erase(oldest);
  }
  return work;
}

void Batcher::Fill(Work& work, std::deque<Job>& queue, std::vector<Job>& ended) const {
  work.batch.kind = queue.front().request.kind;
  int room = budget_.TokensAt(work.batch.kind.top_k);
  std::vector<Job> passed_over;
  for (; room > 0 && !queue.empty(); queue.pop_front()) {
    Job& job = queue.front();
    job.outcome.status = CheckStillWanted(job.request, work.started);
    const Segment piece = NextPiece(job);
    if (job.outcome.status.ok() && (job.request.kind != work.batch.kind || piece.tokens > room)) {
      passed_over.push_back(std::move(job));
      continue;
    }
    job.outcome.queue_time += work.started - job.waiting_since;
    if (!job.outcome.status.ok()) {
      ended.push_back(std::move(job));
      continue;
    }
    room -= piece.tokens;
    work.batch.segments.push_back(piece);
    work.jobs.push_back(std::move(job));
  }
  std::move(passed_over.rbegin(), passed_over.rend(), std::front_inserter(queue));
}

Segment Batcher::NextPiece(const Job& job) const {
  const Segment& whole = job.request.whole;
  return whole.Slice(job.tokens_done, std::min(whole.tokens - job.tokens_done,
                                               budget_.TokensAt(job.request.kind.top_k)));
}

void Batcher::Complete(Work work, Clock::time_point now, std::vector<Job>& ended) {
  const int batch_tokens = work.batch.tokens();
  for (std::size_t i = 0; i < work.jobs.size(); ++i) {
    Job& job = work.jobs[i];
    job.tokens_done += work.batch.segments[i].tokens;
    job.outcome.compute_time += now - work.started;
    job.outcome.batch_tokens = std::max(job.outcome.batch_tokens, batch_tokens);
    if (job.tokens_done == job.request.whole.tokens) {
      ended.push_back(std::move(job));
    } else {
      Add(std::move(job), now);
    }
  }
}

void Batcher::Clear(std::vector<Job>& ended) {
  for (auto& [layer, queue] : queues_) std::ranges::move(queue, std::back_inserter(ended));
  queues_.clear();
}

}  // namespace expertd
