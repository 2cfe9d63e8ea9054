// Abseil's status, and the one in the client's public interface.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "expertd/client.h"

namespace expertd {

inline Status ToPublic(const absl::Status& status) {
  return {static_cast<StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status ToAbsl(const Status& status) {
  return {static_cast<absl::StatusCode>(status.code), status.message};
}

}  // namespace expertd
