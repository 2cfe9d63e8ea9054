#include "base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"

namespace expertd {
namespace {

// The bytes of the printable character that `text` starts with, or 0 if it starts with none.
std::size_t PrintableLength(absl::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t length = std::countl_one(lead);
  if (length == 0) return lead >= ' ' && lead != 0x7F ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (std::countl_one(static_cast<unsigned char>(byte)) != 1) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  // By length. Lower codes have a shorter encoding, or are the C1 controls.
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  const bool line_break = code == 0x2028 || code == 0x2029;
  return code >= kLeast.at(length) && code <= 0x10FFFF && !surrogate && !line_break ? length : 0;
}

// Levenshtein's.
std::size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::ranges::iota(row, 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string OneLine(absl::string_view text) {
  std::string line;
  while (!text.empty()) {
    const std::size_t length = PrintableLength(text);
    line += length > 0 ? std::string(text.substr(0, length)) : absl::CEscape(text.substr(0, 1));
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return line;
}

std::string ClosestTo(std::string_view word, std::span<const std::string> choices) {
  constexpr std::size_t kShortestPart = 4;
  const std::size_t most_slips = std::max<std::size_t>((word.size() + 1) / 3, 1);
  std::string closest;
  std::pair<bool, std::size_t> least;
  for (const std::string& choice : choices) {
    const std::size_t distance = EditDistance(word, choice);
    // As `threads` for `cpu_threads`, or `model_path` for `model`.
    const bool is_part = std::min(word.size(), choice.size()) >= kShortestPart &&
                         (choice.contains(word) || word.contains(choice));
    const std::pair cost(distance > most_slips, distance);
    if ((distance > most_slips && !is_part) || (!closest.empty() && cost >= least)) continue;
    closest = choice;
    least = cost;
  }
  return closest;
}

}  // namespace expertd
