// Decides what the device runs next. It has no thread, lock or clock: callers pass the time.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "kernels/backend.h"
#include "server/engine/request.h"

namespace expertd {

struct Job {
  Request request;
  Done done;
  Outcome outcome;
  int tokens_done = 0;
  Clock::time_point waiting_since;
};

// A batch, and the job behind each of its segments.
struct Work {
  Batch batch;
  std::vector<Job> jobs;
  Clock::time_point started;
};

// One queue a layer. The layer whose request has waited longest goes next, with as many others of
// the same kind as fit the budget. A request above the budget runs a piece at a time, and rejoins
// the back of its queue after each, so it delays others by one piece at most.
class Batcher {
 public:
  explicit Batcher(const BatchBudget& budget) : budget_(budget) {}

  bool empty() const { return queues_.empty(); }

  void Add(Job job, Clock::time_point now);

  // The next batch, which is empty only if nothing waits. Expired and cancelled jobs that it meets
  // go to `ended`.
  Work Take(Clock::time_point now, std::vector<Job>& ended);

  // Accounts for work that has run. Jobs that are now complete go to `ended`.
  void Complete(Work work, Clock::time_point now, std::vector<Job>& ended);

  // Moves every waiting job to `ended`.
  void Clear(std::vector<Job>& ended);

 private:
  void Fill(Work& work, std::deque<Job>& queue, std::vector<Job>& ended) const;
  Segment NextPiece(const Job& job) const;

  BatchBudget budget_;
  std::map<int, std::deque<Job>> queues_;  // By layer; none is empty.
};

}  // namespace expertd
