// Chooses the layer that runs next. The layers held form a ring, the last followed by the first,
// and are named here by their place in it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/request.h"

namespace expertd {

enum class Policy : std::uint8_t {
  // Callers that walk the layers stay spread out under oldest-first, and almost never share a pass
  // over the weights. Serving the rearmost makes them bunch up, and then they move together.
  kConvoy,
  // For a server that holds only some layers, where a convoy would leave the other devices idle.
  kOldestFirst,
};

// Recent averages.
struct Traffic {
  // The share of requests that came when the layer before had run more recently than their own. It
  // is near 1 for callers that walk, 1/2 for unrelated arrivals and 0 for callers that stay put.
  double following = 0;
  Clock::duration batch_time = {};
};

class TrafficMeter {
 public:
  explicit TrafficMeter(int places) : last_run_(places, Clock::time_point::min()) {}

  const Traffic& traffic() const { return traffic_; }

  void RecordArrival(int place);
  void RecordBatch(int place, Clock::duration time, Clock::time_point now);

 private:
  Traffic traffic_;
  std::vector<Clock::time_point> last_run_;
};

inline constexpr Clock::time_point kNoneWaiting = Clock::time_point::max();

// `waiting_since` has, for each place, when its first request began to wait, or kNoneWaiting. Some
// request must wait.
int ChoosePlace(Policy policy, std::span<const Clock::time_point> waiting_since,
                const Traffic& traffic, Clock::time_point now);

}  // namespace expertd
