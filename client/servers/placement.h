// Which servers can run a layer between them.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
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

// The first expert and the count of each of some shards.
using Split = std::vector<std::pair<int, int>>;

Split SplitOf(const std::vector<Shard>& shards);
int ExpertsOf(const std::vector<Shard>& shards);

// Among servers of one checkpoint, shards of `layer` that do not overlap, in the order of their
// experts. They are those with the most experts; of such sets, the one with the fewest experts that
// only a CPU holds, and then with the fewest shards. Empty if no server holds the layer.
std::vector<Shard> BestShards(const Descriptions& servers, int layer);

// The shards to call: those of `kept` while no others hold more experts, so that results keep their
// bits, and otherwise the best. Fails with NOT_FOUND if none holds the layer. Fails with
// FAILED_PRECONDITION if overlaps leave out an expert that is held, or, unless `allow_partial`, if
// some experts are missing.
absl::StatusOr<std::vector<Shard>> ShardsOf(const Descriptions& servers, int layer,
                                            bool allow_partial, const Split& kept);

// Leaves only the replicas with these `numerics`, so that results keep their bits. If there is
// none, it first sets `numerics` to the best kind at hand: a GPU's before a CPU's, then the
// commonest.
void KeepOneKind(const Descriptions& servers, Shard& shard, std::string& numerics);

// All that any of them holds, ascending.
std::vector<int> LayersOf(const Descriptions& servers);

}  // namespace expertd
