// What the load generator sends, and what it expects back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "client/expertctl/load_buffer.h"
#include "expertd/client.h"

namespace expertd {

// Random normal rows, repeated. Each call takes a run from its own place, and so meets other
// experts.
class LoadInputs {
 public:
  static constexpr int kDistinctRows = 1024;

  struct Pick {
    int layer = 0;
    int first_row = 0;  // Below kDistinctRows.
    int tokens = 0;
  };

  LoadInputs(const ModelInfo& model, DType dtype, int most_tokens, bool shared);

  std::int64_t OutputBytes(int tokens) const { return tokens * width_ * SizeOf(output_dtype()); }

  ForwardCall CallOf(const Pick& pick, std::span<std::byte> output) const;

  // Records a layer's output for every row.
  Status Learn(const Client& client, int layer);

  // Fails with kDataLoss if the layer has been learnt, and a row has other bits.
  Status Check(const Pick& pick, std::span<const std::byte> output) const;

 private:
  DType output_dtype() const { return DefaultOutputType(dtype_, /*partial_sum=*/false); }

  std::int64_t width_;
  DType dtype_;
  LoadBuffer rows_;
  LoadBuffer router_rows_;     // Empty unless the model needs them.
  std::vector<float> scales_;  // Empty except for FP8.
  std::map<int, std::vector<std::byte>> learnt_;
};

}  // namespace expertd
