// Small helpers for absl::Status.
#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

#define EXPERTD_RETURN_IF_ERROR(expression)                   \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define EXPERTD_JOIN_INNER(a, b) a##b
#define EXPERTD_JOIN(a, b) EXPERTD_JOIN_INNER(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define EXPERTD_ASSIGN_OR_RETURN(target, expression)                                          \
  auto EXPERTD_JOIN(result_, __LINE__) = (expression);                                        \
  if (!EXPERTD_JOIN(result_, __LINE__).ok()) return EXPERTD_JOIN(result_, __LINE__).status(); \
  target = *std::move(EXPERTD_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace expertd {

template <typename... Pieces>
absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// `status`, with its message introduced by what it is about.
inline absl::Status About(const std::string& subject, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(subject, ": ", status.message())};
}

}  // namespace expertd
