// Chooses the layer that runs next. The layers held form a ring, the last followed by the first,
// and are named here by their place in it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/request.h"

namespace expertd {

enum class Policy : std::uint8_t {
  // Serves the caller that is furthest behind, until it catches up with the others. From then on
  // they ask for the same layer at the same time, and share each pass over its weights. Under
  // oldest-first they would stay spread over the layers.
  kConvoy,
  // For a server that holds only some layers, where a convoy would leave the other devices idle.
  kOldestFirst,
};

// Recent averages.
struct Traffic {
  // How much callers walk the layers in order, as a model's forward pass does. A request for layer
  // N counts as walking if layer N - 1 ran after N last did. The share that do is near 1 for
  // callers that walk, 1/2 for unrelated arrivals, and 0 for callers that keep to one layer.
  double walking_share = 0;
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
