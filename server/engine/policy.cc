#include "server/engine/policy.h"

#include <algorithm>

namespace expertd {
namespace {

// A request is held back so that callers at earlier layers can catch up with it. If callers do not
// walk the layers, none ever will, and it would starve. This threshold is well above chance (1/2),
// and below what walking callers show before they have gathered.
constexpr double kMinWalkingShare = 2.0 / 3;
// A convoy reaches any layer within one pass, so a cap below that would break it up.
constexpr double kMaxWaitPasses = 1.5;

constexpr int kArrivalsAveraged = 256;
constexpr int kBatchesAveraged = 16;

// The waiting place just after the widest empty stretch; of several, the one that waited longest.
int Rearmost(std::span<const Clock::time_point> waiting_since) {
  const int places = static_cast<int>(waiting_since.size());
  int previous = -1;  // The last waiting place, one turn back.
  while (waiting_since[previous + places] == kNoneWaiting) --previous;
  int rearmost = 0;
  int widest = 0;
  for (int place = 0; place < places; ++place) {
    if (waiting_since[place] == kNoneWaiting) continue;
    const int stretch = place - previous;
    if (stretch > widest || (stretch == widest && waiting_since[place] < waiting_since[rearmost])) {
      rearmost = place;
      widest = stretch;
    }
    previous = place;
  }
  return rearmost;
}

}  // namespace

void TrafficMeter::RecordArrival(int place) {
  const Clock::time_point before = place == 0 ? last_run_.back() : last_run_[place - 1];
  const double walks = before > last_run_[place] ? 1 : 0;
  traffic_.walking_share += (walks - traffic_.walking_share) / kArrivalsAveraged;
}

void TrafficMeter::RecordBatch(int place, Clock::duration time, Clock::time_point now) {
  last_run_[place] = now;
  traffic_.batch_time += (time - traffic_.batch_time) / kBatchesAveraged;
}

int ChoosePlace(Policy policy, std::span<const Clock::time_point> waiting_since,
                const Traffic& traffic, Clock::time_point now) {
  const auto oldest = std::ranges::min_element(waiting_since);
  const Clock::duration pass = traffic.batch_time * std::ssize(waiting_since);
  const bool gather = policy == Policy::kConvoy && traffic.walking_share >= kMinWalkingShare &&
                      now - *oldest < kMaxWaitPasses * pass;
  return gather ? Rearmost(waiting_since) : static_cast<int>(oldest - waiting_since.begin());
}

}  // namespace expertd
