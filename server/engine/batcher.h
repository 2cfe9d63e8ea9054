// Decides what the device runs next. It has no thread, lock or clock: callers pass the time.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

#include "base/size_band.h"
#include "kernels/batch.h"
#include "server/engine/batch_times.h"
#include "server/engine/policy.h"
#include "server/engine/request.h"

namespace expertd {

struct Job {
  Request request;
  Done done;
  Outcome outcome;
  bool runs_even_if_late = false;  // Provided that it starts before its deadline.

  // The rest is the batcher's.
  int tokens_left = 0;  // Still to be taken.
  int segments_running = 0;
  Clock::duration cost = {};  // Its part of the time foreseen for its queue.
  Clock::time_point waiting_since;
  Clock::time_point timed_until;  // The outcome's times cover the job's life up to here.
};

struct Work {
  Batch batch;
  Clock::time_point started;
  Clock::duration foreseen_time = {};
  Clock::time_point deadline = Clock::time_point::max();  // The earliest of its jobs'.
  std::vector<std::list<Job>::iterator> jobs;  // Behind each segment. The batcher owns them.
};

// Each layer has a queue of small requests and one of large. Small ones go first, in the order of
// layers that the policy gives. Large ones go oldest first, and keep about half the device's time.
// A batch is the first request of a queue and as many others of its kind as fit the budget and make
// none in it late. A request above the budget runs in segments, and rejoins the back of its queue
// after each.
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

  // What a call would meet if it were added now.
  struct Forecast {
    Clock::duration wait = {};  // The device's time for other calls, until this one is done.
    Clock::duration run = {};   // The time that it adds.
    // Whether calls of its size have well under an even share of the work that waits.
    bool band_is_underserved = false;
  };

  explicit Batcher(Options options);
  Batcher(Batcher&&) = default;  // Not copyable: outstanding work points into it.

  // Whether nothing is left to take. Work may still be outstanding.
  bool empty() const { return waiting() == 0; }

  // Whether nothing waits or runs.
  bool idle() const { return empty() && leaving_.empty(); }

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

  // For both, the request must have at least one token, and a layer that is held.
  Forecast Foresee(const Request& request, Clock::time_point now) const;
  void Add(Job job, Clock::time_point now);

  // The next batch, which is empty only if nothing live waits. Jobs that it meets go to `ended`
  // if they are cancelled, or if the batch would end after their deadline.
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
    Clock::duration time = {};  // Foreseen for all of it.
  };

  // The queues of one size of request, by place in the ring of layers.
  struct SizeClass {
    explicit SizeClass(std::size_t places) : queues(places), waiting_since(places, kNoneWaiting) {}

    std::vector<Queue> queues;
    // Of each queue's first job. Kept apart so that a choice reads a few cache lines only.
    std::vector<Clock::time_point> waiting_since;
    int jobs = 0;
    int full_queues = 0;
    Clock::duration time = {};  // The sum of the queues'.
  };

  int PlaceOf(int layer) const;
  bool LargeGoNext() const;
  // In as many batches as it takes.
  Clock::duration TimeFor(std::int64_t slots) const;
  // If it came to have this many slots, or the most that it can.
  Clock::time_point EndOf(const Work& work, std::int64_t slots) const;
  void Fill(Work& work, SizeClass& size_class, int place, std::vector<Job>& ended);
  void SetTokensLeft(Job& job, int tokens, SizeClass& size_class, Queue& queue);
  void EndIfIdle(JobRef job, std::vector<Job>& ended);

  Options options_;
  SizeClass small_;
  SizeClass large_;
  std::list<Job> leaving_;  // With nothing left to take, until their last segment completes.

  BatchTimes batch_times_;
  // As foreseen: the time of the outstanding work, and its end.
  Clock::duration time_taken_ = {};
  Clock::time_point busy_until_ = Clock::time_point::min();
  PerSizeBand<Clock::duration> band_costs_ = {};  // Of the jobs that wait.

  TrafficMeter small_traffic_;
  int small_expected_for_ = 0;  // In large batches.
  Clock::time_point last_completed_ = Clock::time_point::min();
  Clock::time_point ready_at_;
  Clock::duration pieces_batch_time_ = {};  // Of the last batch that began with a piece of a call.
  Clock::duration large_batch_time_ = {};   // Of the last one.
  Clock::duration large_held_for_ = {};     // By small batches, since a large one was taken.
};

}  // namespace expertd
