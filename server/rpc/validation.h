// What a ForwardRequest must satisfy before any memory is spent on it.
#pragma once

#include "absl/status/statusor.h"
#include "expertd/v1/expertd.pb.h"
#include "proto/codec.h"
#include "server/engine/request.h"

namespace expertd {

// Checks all but the ids' values. In the request, Rows that need memory have a width, and no data
// yet. An error names the field, what was expected and what came.
absl::StatusOr<Request> ValidateForward(const v1::ForwardRequest& header, const Payloads& payloads,
                                        const v1::DescribeResponse& model);

}  // namespace expertd
