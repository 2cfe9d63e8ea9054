#include <chrono>
#include <vector>

#include "base/status.h"
#include "bench/stopwatch.h"

namespace expertd {
namespace {

class HostStopwatch final : public Stopwatch {
 public:
  explicit HostStopwatch(Backend& backend) : backend_(backend) {}

  absl::Status Add(const Batch& batch) override {
    Segment& segment = batches_.emplace_back(batch).segments.front();
    const std::int64_t bytes = segment.input.BytesOf(segment.tokens);
    EXPERTD_ASSIGN_OR_RETURN(HostMemory input, backend_.AllocateHost(bytes));
    std::copy_n(segment.input.data, bytes, input.get());
    segment.input.data = inputs_.emplace_back(std::move(input)).get();
    return absl::OkStatus();
  }

  absl::StatusOr<double> Lap() override {
    const auto start = std::chrono::steady_clock::now();
    for (const Batch& batch : batches_) EXPERTD_RETURN_IF_ERROR(backend_.Run(batch));
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    return time.count() / static_cast<double>(batches_.size());
  }

 private:
  Backend& backend_;
  std::vector<Batch> batches_;
  std::vector<HostMemory> inputs_;
};

}  // namespace

std::unique_ptr<Stopwatch> CreateHostStopwatch(Backend& backend) {
  return std::make_unique<HostStopwatch>(backend);
}

}  // namespace expertd
