// The fields that the public structs share with `expertd.v1.DescribeResponse`, by their names
// there. The client, expertctl and the Python module all go through these lists.
#pragma once

namespace expertd {

// Calls `visit(name, member)` for each. `info` is a ModelInfo, const or not.
template <typename Info, typename Visit>
void ForEachModelField(Info& info, const Visit& visit) {
  visit("version", info.version);
  visit("model_name", info.model_name);
  visit("family", info.family);
  visit("fingerprint", info.fingerprint);
  visit("device", info.device);
  visit("numerics", info.numerics);
  visit("layers", info.layers);
  visit("model_layers", info.model_layers);
  visit("hidden_size", info.hidden_size);
  visit("expert_width", info.expert_width);
  visit("num_experts", info.num_experts);
  visit("first_expert", info.first_expert);
  visit("experts_held", info.experts_held);
  visit("top_k", info.top_k);
  visit("latent_size", info.latent_size);
  visit("shared_width", info.shared_width);
  visit("needs_router_input", info.needs_router_input);
  visit("formats", info.formats);
  visit("weight_bytes", info.weight_bytes);
  visit("compute_dtype", info.compute_dtype);
  visit("max_batch_tokens", info.max_batch_tokens);
  visit("max_message_bytes", info.max_message_bytes);
  visit("max_top_k", info.max_top_k);
  visit("options", info.options);
}

// The same for a ServerInfo.
template <typename Info, typename Visit>
void ForEachServerField(Info& info, const Visit& visit) {
  visit("fingerprint", info.fingerprint);
  visit("layers", info.layers);
  visit("first_expert", info.first_expert);
  visit("experts_held", info.experts_held);
  visit("numerics", info.numerics);
  visit("digest", info.digest);
}

}  // namespace expertd
