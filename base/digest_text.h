// 64-bit hashes as text.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace expertd {

inline constexpr std::size_t kHashDigits = 16;

inline std::string HashText(std::uint64_t hash) {
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

// The hex digits of each part in turn. Stripped checkpoints store this form.
inline std::string DigestText(std::span<const std::uint64_t> parts) {
  std::string text;
  for (const std::uint64_t part : parts) text += HashText(part);
  return text;
}

// The inverse of DigestText.
inline std::optional<std::vector<std::uint64_t>> ParseDigest(const std::string& text) {
  if (text.empty() || text.size() % kHashDigits != 0) return std::nullopt;
  std::vector<std::uint64_t> parts(text.size() / kHashDigits);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!absl::SimpleHexAtoi(text.substr(i * kHashDigits, kHashDigits), &parts[i])) {
      return std::nullopt;
    }
  }
  return parts;
}

}  // namespace expertd
