// Calls fall into bands by their tokens. Each band has its own histograms, and its own share of an
// overloaded server.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace expertd {

inline constexpr auto kSizeBandNames = std::to_array({"1-8", "9-64", "65-512", "513+"});

template <typename Value>
using PerSizeBand = std::array<Value, kSizeBandNames.size()>;

inline int SizeBandOf(std::int64_t tokens) {
  constexpr auto kMostTokens = std::to_array<std::int64_t>({8, 64, 512});
  return static_cast<int>(std::ranges::lower_bound(kMostTokens, tokens) - kMostTokens.begin());
}

}  // namespace expertd
