// Runs of layer numbers, as text.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"

namespace expertd {

// "4-7" for 4 numbers from 4.
inline std::string RangeText(int first, int count) {
  return absl::StrCat(first, "-", first + count - 1);
}

// "0-3, 5, 7-8" for ascending `numbers`.
inline std::string RangesText(std::span<const int> numbers) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    absl::StrAppend(&text, first > 0 ? ", " : "", numbers[first]);
    if (last > first) absl::StrAppend(&text, "-", numbers[last]);
  }
  return text;
}

}  // namespace expertd
