// Text that comes from users.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/strings/string_view.h"

namespace expertd {

// `text` with control characters, and bytes that are not UTF-8, escaped as in C. So it stays on one
// line of a log, and is valid in a metric's label or a protobuf string.
std::string OneLine(absl::string_view text);

// The one of `choices` that `word` is most likely a slip for, or empty if none is close.
std::string ClosestTo(std::string_view word, std::span<const std::string> choices);

}  // namespace expertd
