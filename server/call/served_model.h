// What a server holds, as plain data. Calls are checked against it, and transports describe it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/digest.h"
#include "model/layer_overrides.h"

namespace expertd {

struct ServedModel {
  bool holds_every_expert() const { return experts.count == spec.num_experts; }

  std::string name;
  std::string family;
  std::string fingerprint;
  LayerSpec spec;
  LayerOverrides overrides;
  std::vector<std::string> options;  // As OptionList gives them, for the whole checkpoint.
  std::vector<int> layers;           // Those held, ascending.
  std::vector<int> all_layers;       // The MoE layers of the whole model.
  ExpertRange experts;
  std::vector<std::string> formats;  // Of the routed experts.
  std::string device;
  std::string numerics;
  int max_batch_tokens = 0;
  std::int64_t max_message_bytes = 0;  // The limit on a request, and on its reply.

  // The load sets these, so read them only once the engine is open.
  std::int64_t weight_bytes = 0;
  Digests layer_digests;
  std::string digest;  // The CombinedDigest.
};

}  // namespace expertd
