// Which servers can run a layer between them.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/servers/description.h"

namespace expertd {

// A run of a layer's experts, and the servers that each hold it.
struct Shard {
  int first_expert = 0;
  int experts = 0;
  std::vector<std::size_t> replicas;  // Indices into the list of servers.
};

// The shards of `layer` in the order of their experts, among servers of one checkpoint. Fails with
// NOT_FOUND if none holds the layer. Fails with FAILED_PRECONDITION if two runs overlap without
// being the same, or, unless `allow_partial`, if some experts are missing.
absl::StatusOr<std::vector<Shard>> ShardsOf(const Descriptions& servers, int layer,
                                            bool allow_partial);

// Leaves only the replicas with these `numerics`, so that results keep their bits. If there is
// none, it first sets `numerics` to the best kind at hand: a GPU's before a CPU's, then the
// commonest.
void KeepOneKind(const Descriptions& servers, Shard& shard, std::string& numerics);

// All that any of them holds, ascending.
std::vector<int> LayersOf(const Descriptions& servers);

}  // namespace expertd
