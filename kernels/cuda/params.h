// Chooses a batch's regime, and collects what its kernels are told.
#pragma once

#include "kernels/cuda/routing/batch_params.h"
#include "kernels/cuda/weights/layer_weights.h"
#include "kernels/cuda/workspace.h"

namespace expertd::gpu {

BatchParams ParamsFor(const LayerWeights& weights, const Workspace& workspace, const Batch& batch,
                      const Routes& routes);

}  // namespace expertd::gpu
