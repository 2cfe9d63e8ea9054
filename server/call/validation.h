// What a call must satisfy before any memory is spent on it.
#pragma once

#include "absl/status/statusor.h"
#include "server/call/layer_call.h"
#include "server/call/served_model.h"
#include "server/engine/request.h"

namespace expertd {

// Checks all but the ids' values. In the request, Rows that need memory have a width, and no data
// yet. An error names the field, what was expected and what came.
absl::StatusOr<Request> Validate(const LayerCall& call, const ServedModel& model);

}  // namespace expertd
