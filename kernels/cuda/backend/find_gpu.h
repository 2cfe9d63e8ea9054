// Tells a machine that has no supported GPU from one whose GPU is broken.
#pragma once

#include "absl/status/status.h"

namespace expertd::gpu {

// OK if the first visible GPU is one that the kernels run on, and its driver is new enough.
// NotFound if the process has no such GPU. Any other code means that there is one, or may be, and
// that it cannot be used.
absl::Status FindGpu();

}  // namespace expertd::gpu
