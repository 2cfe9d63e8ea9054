// A backend that a test can stall or break.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "kernels/backend.h"

namespace expertd {

// It computes nothing, and records the size of each batch.
class FakeBackend final : public Backend {
 public:
  explicit FakeBackend(bool asynchronous = false, std::string numerics = "fake")
      : asynchronous_(asynchronous), numerics_(std::move(numerics)) {}

  bool asynchronous() const override { return asynchronous_; }
  std::span<const int> rows_of_expert() const override { return {}; }
  std::string device() const override { return "fake"; }
  std::string numerics() const override { return numerics_; }

  absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) override {
    return HostMemory(static_cast<std::byte*>(std::calloc(bytes, 1)), std::free);
  }

  absl::Status Start(const Batch& batch) override {
    const std::lock_guard lock(mutex_);
    batch_tokens_.push_back(batch.tokens());
    last_batch_ = batch;
    for (const Segment& segment : batch.segments) {
      if (!batch.kind.has_ids()) continue;
      ids_given_.insert(ids_given_.end(), segment.ids.Row<std::int32_t>(0),
                        segment.ids.Row<std::int32_t>(segment.tokens));
    }
    changed_.notify_all();
    return absl::OkStatus();
  }

  absl::StatusOr<Progress> Poll() override {
    std::unique_lock lock(mutex_);
    if (!asynchronous_) changed_.wait(lock, [&] { return progress_ == Progress::kDone; });
    if (!result_.ok()) return result_;
    return progress_;
  }

  // Batches get no further than `stage`.
  void Stall(Progress stage = Progress::kComputing) {
    const std::lock_guard lock(mutex_);
    progress_ = stage;
  }

  // Batches end with `result` from now on.
  void Resume(const absl::Status& result = absl::OkStatus()) {
    const std::lock_guard lock(mutex_);
    progress_ = Progress::kDone;
    result_ = result;
    changed_.notify_all();
  }

  // Each layer then turns out larger than the 100 bytes that were measured.
  void GrowLayersBy(int bytes) { growth_ = bytes; }

  // The tokens of each batch so far, once at least `count` have started.
  std::vector<int> AwaitBatches(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return batch_tokens_.size() >= count; });
    return batch_tokens_;
  }

  Batch last_batch() {
    const std::lock_guard lock(mutex_);
    return last_batch_;
  }

  // The experts that requests have brought with them.
  std::vector<std::int32_t> ids_given() {
    const std::lock_guard lock(mutex_);
    return ids_given_;
  }

 private:
  absl::StatusOr<Footprint> Measure() override {
    Footprint footprint = {.scratch = 50, .free = 499, .may_grow = growth_ > 0};
    for (const auto& layer : residency().layers) footprint.layers[layer.first] = 100;
    return footprint;
  }
  absl::Status Allocate() override { return absl::OkStatus(); }
  absl::Status LoadParameters(int layer, Parameters /*parameters*/) override {
    return Grow(layer, growth_, 0);
  }
  absl::Status LoadMatrix(const WeightSource& /*source*/, const MatrixToLoad& /*matrix*/) override {
    return absl::OkStatus();
  }

  const bool asynchronous_;
  const std::string numerics_;
  int growth_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  Progress progress_ = Progress::kDone;
  absl::Status result_;
  std::vector<int> batch_tokens_;
  Batch last_batch_;
  std::vector<std::int32_t> ids_given_;
};

}  // namespace expertd
