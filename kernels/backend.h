// The interface between the engine and a device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/layer_spec.h"
#include "kernels/weight_source.h"

namespace expertd {

// Consecutive tokens of one request. The buffers lie in memory from Backend::AllocateHost.
struct Segment {
  int tokens = 0;  // T
  DType input_type = DType::kBF16;
  const std::byte* input = nullptr;  // [T, H]
  DType output_type = DType::kBF16;
  std::byte* output = nullptr;  // [T, H]
  // [T, K]. Read if the caller routes, when every id must be kNoExpert or below E. Otherwise they
  // receive the router's choice, best first, unless they are null.
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
};

// What the requests of one batch have in common.
struct BatchKind {
  int layer = 0;
  bool caller_routes = false;
  int top_k = 0;  // The layer's K, unless the caller routes.

  bool operator==(const BatchKind&) const = default;
};

struct Batch {
  BatchKind kind;
  std::vector<Segment> segments;

  int tokens() const {
    int sum = 0;
    for (const Segment& segment : segments) sum += segment.tokens;
    return sum;
  }
};

// The largest batch, for which a backend sizes its scratch memory.
struct BatchBudget {
  static constexpr int kMaxTokens = 65536;

  int tokens = 0;
  int slots = 0;

  static BatchBudget For(const LayerSpec& spec, int tokens) {
    return {.tokens = tokens, .slots = std::max(tokens * spec.top_k, kMaxTopK)};
  }

  // A caller's K above the layer's leaves room for fewer tokens, but always for one.
  int TokensAt(int top_k) const { return std::min(tokens, slots / top_k); }
};

// In bytes of the memory that holds the weights.
struct Footprint {
  std::int64_t layer = 0;
  std::int64_t scratch = 0;
  std::int64_t free = 0;
};

// Memory that the host and the device can both address, aligned for any element.
using HostMemory = std::unique_ptr<std::byte, void (*)(void*)>;

// Told the number of matrices loaded so far and the total. An error stops the load.
using LoadProgress = std::function<absl::Status(std::int64_t done, std::int64_t total)>;

// Runs batches on one device. A token's output has the same bits in any batch. One thread at a time
// may use a backend. An error from Start or Wait means that the device is lost.
class Backend {
 public:
  virtual ~Backend() = default;

  // Such as "cuda: NVIDIA H100 80GB HBM3".
  virtual std::string device() const = 0;

  virtual absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) = 0;

  // Allocates all weights and scratch, and loads `layers` of `source`. Call it once. What does not
  // fit is refused before anything is read, with a range of layers that would.
  absl::Status Load(const WeightSource& source, std::span<const int> layers,
                    const BatchBudget& budget, const LoadProgress& progress);

  // Begins a batch of at least one token within the budget, on a layer that is loaded. It returns
  // quickly; `batch` and its buffers must stay as they are until Wait returns.
  virtual absl::Status Start(const Batch& batch) = 0;

  // Returns once the batch that was started has its outputs written.
  virtual absl::Status Wait() = 0;

  // Start, then Wait.
  absl::Status Run(const Batch& batch);

 protected:
  virtual absl::StatusOr<Footprint> Measure(const LayerSpec& spec, const BatchBudget& budget) = 0;
  virtual absl::Status Allocate(const LayerSpec& spec, std::span<const int> layers,
                                const BatchBudget& budget) = 0;
  virtual absl::Status LoadMatrix(const WeightSource& source, MatrixId id) = 0;
};

}  // namespace expertd
