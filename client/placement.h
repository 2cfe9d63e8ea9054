// Which servers can run a layer between them.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/v1/expertd.pb.h"

namespace expertd {

using Descriptions = std::vector<std::shared_ptr<const v1::DescribeResponse>>;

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

// All that any of them holds, ascending.
std::vector<int> LayersOf(const Descriptions& servers);

}  // namespace expertd
