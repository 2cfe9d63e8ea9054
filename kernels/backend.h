// The interface between the engine and a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/batch.h"
#include "model/weight_source.h"

namespace expertd {

// What a backend keeps of a model.
struct Residency {
  Residency() = default;
  Residency(const WeightSource& source, std::span<const int> layer_numbers, int max_batch_tokens,
            std::optional<ExpertRange> some_experts = std::nullopt);

  // The number of the GEMM's matrices that are held. The holder of expert 0 has the shared one.
  int CountOf(Gemm gemm) const;

  LayerSpec OwnSpec(int layer) const { return SpecOfLayer(spec, overrides, layer); }

  LayerSpec spec;
  LayerOverrides overrides;
  BatchBudget budget;
  std::map<int, PerGemm<Format>> layers;
  ExpertRange experts;  // Routes to the others are masked.
  // Whether a GPU holds BF16 matrices in 12 bits where it can. The results are the same without.
  bool squeezes = true;
};

// In bytes of the memory that holds the weights.
struct Footprint {
  std::int64_t weights() const;

  std::map<int, std::int64_t> layers;
  std::int64_t scratch = 0;  // All the rest, with any room left unused between weights.
  std::int64_t free = 0;
  bool may_grow = false;  // Whether a layer's size is only its least, until it is loaded.
};

// One matrix to load, and its place in a GEMM.
struct MatrixToLoad {
  MatrixId weights;
  std::optional<MatrixId> bias;
  Gemm gemm = Gemm::kUp;
  int index = 0;   // Among the experts held.
  int factor = 0;  // 1 for the up matrix of a gated GEMM.
};

// Memory that the host and the device can both address, aligned for any element.
using HostMemory = std::unique_ptr<std::byte, void (*)(void*)>;

// Told the number of matrices loaded so far and the total. An error stops the load.
using LoadProgress = std::function<absl::Status(std::int64_t done, std::int64_t total)>;

enum class Progress : std::uint8_t { kComputing, kCopyingOut, kDone };

// Runs batches on one device. A token's output has the same bits in any batch. One thread at a time
// may use a backend. An error from Start or Poll means that the device is lost.
class Backend {
 public:
  virtual ~Backend() = default;

  // Such as "cuda: NVIDIA H100 80GB HBM3".
  virtual std::string device() const = 0;

  // The kind of device and its kernel path, such as "cuda sm90". Backends of one build that say the
  // same give the same bits.
  virtual std::string numerics() const = 0;

  // `format` itself, or the one that it is widened to for lack of kernels.
  virtual Format HeldAs(Format format) const { return format; }

  virtual absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) = 0;

  // Makes other memory serve as AllocateHost's does, for as long as the result lives. Unlike the
  // rest, any thread may call it at any time.
  using Pin = std::shared_ptr<void>;
  virtual absl::StatusOr<Pin> PinHost(std::span<std::byte> /*memory*/) const { return Pin(); }

  // Allocates all weights and scratch, and loads them from `source`. Call it once. What does not
  // fit is refused with a range of layers that should: before anything is read or, where sizes
  // depend on the weights, as soon as it is certain.
  absl::Status Load(const WeightSource& source, const Residency& residency,
                    const LoadProgress& progress);

  // Whether the device works apart from the host's cores. Then a second batch may be started before
  // the first is done, and the copies of one overlap the computing of the other.
  virtual bool asynchronous() const { return false; }

  // Begins a batch of at least one token within the budget, on a layer that is loaded. It returns
  // quickly; `batch` and its buffers must stay as they are until it is done.
  virtual absl::Status Start(const Batch& batch) = 0;

  // How far the oldest batch has come. Once it is done, its outputs are written and the next batch
  // is the oldest. A backend that computes on the host does so in this call.
  virtual absl::StatusOr<Progress> Poll() = 0;

  // The routes that each expert held got in the batch last done. Valid until the next Start.
  virtual std::span<const int> rows_of_expert() const = 0;

  // Starts a batch, with no other running, and polls until it is done.
  absl::Status Run(const Batch& batch);

  // What Load allocated.
  const Footprint& footprint() const { return footprint_; }

 protected:
  const Residency& residency() const { return residency_; }

  virtual absl::StatusOr<Footprint> Measure() = 0;
  virtual absl::Status Allocate() = 0;
  virtual absl::Status LoadParameters(int layer, Parameters parameters) = 0;
  virtual absl::Status LoadMatrix(const WeightSource& source, const MatrixToLoad& matrix) = 0;
  virtual absl::Status FinishLoad() { return absl::OkStatus(); }

  // Adds to what was measured, and fails if the whole no longer fits.
  absl::Status Grow(int layer, std::int64_t layer_bytes, std::int64_t scratch_bytes);

 private:
  Residency residency_;
  Footprint footprint_;
};

}  // namespace expertd
