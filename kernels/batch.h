// The work that a backend is given.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/layer_spec.h"

namespace expertd {

// A matrix with a row for each token, in memory from Backend::AllocateHost. Absent if null.
struct Rows {
  std::byte* data = nullptr;
  DType dtype = DType::kBF16;
  int width = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr std::int64_t BytesOf(std::int64_t tokens) const {
    return tokens * width * SizeOf(dtype);
  }
  template <typename Element = std::byte>
  Element* Row(std::int64_t token) const {
    return reinterpret_cast<Element*>(data + BytesOf(token));
  }
};

// Consecutive tokens of one request. With `routed_only`, input and output are [T, D].
struct Segment {
  int tokens = 0;     // T
  Rows input;         // [T, H]
  Rows input_scales;  // F32 [T, H / 128 rounded up], for an input in F8_E4M3.
  Rows router_input;  // [T, H], if the router runs and has a separate input.
  Rows logits;        // [T, E], if the caller brings them.
  Rows output;        // [T, H]
  // I32 and F32 [T, K], both or neither. What the caller brings is read, and every id must be
  // kNoExpert or below E. The rest is written: the router's choice comes best first.
  Rows ids;
  Rows weights;

  std::array<Rows*, 7> all_rows() {
    return {&input, &input_scales, &router_input, &logits, &output, &ids, &weights};
  }

  Segment Slice(int first, int count) const {
    Segment slice = *this;
    slice.tokens = count;
    for (Rows* rows : slice.all_rows()) {
      if (*rows) rows->data = rows->Row(first);
    }
    return slice;
  }
};

// What the caller brings beside hidden states.
enum class Given : std::uint8_t { kNothing, kLogits, kLogitsAndIds, kIdsAndWeights };

// What the requests of one batch have in common.
struct BatchKind {
  int layer = 0;
  Given given = Given::kNothing;
  int top_k = 0;  // The layer's K, unless the caller brings ids.
  // Leaves out the latent projections and the shared expert. Only with kIdsAndWeights.
  bool routed_only = false;

  constexpr bool has_ids() const { return given >= Given::kLogitsAndIds; }
  constexpr bool has_logits() const {
    return given == Given::kLogits || given == Given::kLogitsAndIds;
  }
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

}  // namespace expertd
