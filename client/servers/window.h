// How many pieces of a call may be unanswered at once.
#pragma once

#include <algorithm>
#include <atomic>

namespace expertd {

// The window must let the server fill its next batch while it runs one, so it grows with a batch's
// time. A wider one would send bursts that keep small calls waiting. Thread-safe.
class Window {
 public:
  int pieces() const { return pieces_; }

  void RecordBatch(double seconds) {
    const double wanted = seconds * kPiecesPerSecond;
    pieces_ = wanted > kFewest ? static_cast<int>(std::min<double>(wanted, kMost)) : kFewest;
  }

 private:
  static constexpr int kFewest = 16;
  static constexpr int kMost = 64;
  static constexpr double kPiecesPerSecond = 16'000;

  std::atomic<int> pieces_ = kFewest;
};

}  // namespace expertd
