#include "server/engine/batch_times.h"

#include <algorithm>
#include <bit>

namespace expertd {
namespace {

constexpr int kBatchesAveraged = 4;
constexpr auto kTimeRemembered = std::chrono::seconds(10);
// A pause of the whole process would otherwise pass for the device's speed.
constexpr double kMostGrowth = 2;
// Of the largest size seen.
constexpr double kFurthestExtrapolation = 2;

}  // namespace

void BatchTimes::Record(std::int64_t slots, Clock::duration time, Clock::time_point now) {
  const Point sample = {.octave = std::bit_width(static_cast<std::uint64_t>(slots)),
                        .slots = static_cast<double>(slots),
                        .seconds = Seconds(time),
                        .updated = now};
  std::erase_if(points_,
                [&](const Point& point) { return now - time > point.updated + kTimeRemembered; });
  const auto point = std::ranges::lower_bound(points_, sample.octave, {}, &Point::octave);
  if (point == points_.end() || point->octave != sample.octave) {
    points_.insert(point, sample);
    return;
  }
  const double seconds = std::min(sample.seconds, kMostGrowth * point->seconds);
  point->slots += (sample.slots - point->slots) / kBatchesAveraged;
  point->seconds += (seconds - point->seconds) / kBatchesAveraged;
  point->updated = now;
}

Clock::duration BatchTimes::Predict(std::int64_t slots) const {
  if (points_.empty() || slots == 0) return {};
  const double size =
      std::min(static_cast<double>(slots), kFurthestExtrapolation * points_.back().slots);
  // The line through the points on either side, or through the last two. The origin is one.
  const auto upper = std::min(std::ranges::lower_bound(points_, size, {}, &Point::slots),
                              std::prev(points_.end()));
  const Point lower = upper == points_.begin() ? Point() : *std::prev(upper);
  // A larger batch takes no less time, and no more for each slot.
  const double slope = std::clamp((upper->seconds - lower.seconds) / (upper->slots - lower.slots),
                                  0.0, upper->seconds / upper->slots);
  const std::chrono::duration<double> time(upper->seconds + slope * (size - upper->slots));
  return std::chrono::round<Clock::duration>(time);
}

}  // namespace expertd
