// Decides what the device runs next. It has no thread, lock or clock: callers pass the time.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "kernels/batch.h"
#include "server/engine/policy.h"
#include "server/engine/request.h"

namespace expertd {

struct Job {
  Request request;
  Done done;
  Outcome outcome;

  // The rest is the batcher's.
  int tokens_left = 0;  // Still to be taken.
  int segments_running = 0;
  Clock::time_point waiting_since;
  Clock::time_point timed_until;  // The outcome's times cover the job's life up to here.
};

struct Work {
  Batch batch;
  Clock::time_point started;
  std::vector<std::list<Job>::iterator> jobs;  // Behind each segment. The batcher owns them.
};

// Each layer has a queue of small requests and one of large. Small ones go first, in the order of
// layers that the policy gives. Large ones go oldest first, and keep about half the device's time.
// A batch is the first request of a queue and as many others of its kind as fit the budget. A
// request above the budget runs in segments, and rejoins the back of its queue after each.
//
// Several Works may be outstanding, and must complete in the order taken. A job goes to `ended`
// exactly once, and never while a segment of it runs.
class Batcher {
 public:
  // A request is large if it, or the call that it is a piece of, has more tokens.
  static constexpr int kMaxSmallTokens = 256;

  struct Options {
    BatchBudget budget;
    std::vector<int> layers;  // Those held, ascending.
    Policy policy = Policy::kConvoy;
  };

  explicit Batcher(Options options);
  Batcher(Batcher&&) = default;  // Not copyable: outstanding work points into it.

  // Whether nothing is left to take. Work may still be outstanding.
  bool empty() const { return waiting() == 0; }

  // The number of requests with tokens not yet taken.
  int waiting() const { return small_.jobs + large_.jobs; }

  // Whether some queue could fill the budget, so that a batch taken now would be no larger if taken
  // later. Large requests do not count while small ones keep coming: those would then have to wait
  // behind two large batches.
  bool HasFullBatch() const {
    return small_.full_queues > 0 || (large_.full_queues > 0 && small_expected_for_ == 0);
  }

  // When to call Take. The first piece of a call, at an idle device, waits for the others for up to
  // half a batch's time, since each batch is another pass over the weights. Nothing else waits.
  Clock::time_point ready_at() const { return ready_at_; }

  // The request must have at least one token, and a layer that is held.
  void Add(Job job, Clock::time_point now);

  // The next batch, which is empty only if nothing live waits. Expired and cancelled jobs that it
  // meets go to `ended`.
  Work Take(Clock::time_point now, std::vector<Job>& ended);

  // Accounts for work that has run. Jobs that are now complete go to `ended`.
  void Complete(Work work, Clock::time_point now, std::vector<Job>& ended);

  // Moves every waiting job to `ended`. No work may be outstanding.
  void Clear(std::vector<Job>& ended);

 private:
  using JobRef = std::list<Job>::iterator;

  struct Queue {
    std::list<Job> jobs;
    std::int64_t tokens = 0;
    std::int64_t slots = 0;
  };

  // The queues of one size of request, by place in the ring of layers.
  struct SizeClass {
    explicit SizeClass(std::size_t places) : queues(places), waiting_since(places, kNoneWaiting) {}

    std::vector<Queue> queues;
    // Of each queue's first job. Kept apart so that a choice reads a few cache lines only.
    std::vector<Clock::time_point> waiting_since;
    int jobs = 0;
    int full_queues = 0;
  };

  int PlaceOf(int layer) const;
  bool LargeGoNext() const;
  void Fill(Work& work, SizeClass& size_class, int place, std::vector<Job>& ended);
  void SetTokensLeft(Job& job, int tokens, SizeClass& size_class, Queue& queue) const;
  void EndIfIdle(JobRef job, std::vector<Job>& ended);

  Options options_;
  SizeClass small_;
  SizeClass large_;
  std::list<Job> leaving_;  // With nothing left to take, until their last segment completes.

  TrafficMeter small_traffic_;
  int small_expected_for_ = 0;  // In large batches.
  Clock::time_point last_completed_ = Clock::time_point::min();
  Clock::time_point ready_at_;
  Clock::duration pieces_batch_time_ = {};  // Of the last batch that began with a piece of a call.
  Clock::duration large_batch_time_ = {};   // Of the last one.
  Clock::duration large_held_for_ = {};     // By small batches, since a large one was taken.
};

}  // namespace expertd
