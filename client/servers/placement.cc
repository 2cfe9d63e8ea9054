#include "client/servers/placement.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/ranges.h"

namespace expertd {

std::vector<int> LayersOf(const Descriptions& servers) {
  std::set<int> layers;
  for (const auto& server : servers) {
    layers.insert(server->layers().begin(), server->layers().end());
  }
  return {layers.begin(), layers.end()};
}

absl::StatusOr<std::vector<Shard>> ShardsOf(const Descriptions& servers, int layer,
                                            bool allow_partial) {
  std::map<std::pair<int, int>, std::vector<std::size_t>> holders;
  for (std::size_t i = 0; i < servers.size(); ++i) {
    if (!std::ranges::contains(servers[i]->layers(), layer)) continue;
    holders[{servers[i]->first_expert(), servers[i]->experts_held()}].push_back(i);
  }
  if (holders.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "no server holds layer ", layer, "; the layers held are ", RangesText(LayersOf(servers))));
  }

  std::vector<Shard> shards;
  std::vector<int> held;
  for (auto& [run, replicas] : holders) {
    const auto [first, count] = run;
    if (!held.empty() && first <= held.back()) {
      return absl::FailedPreconditionError(
          absl::StrCat("layer ", layer, ": one server holds experts ",
                       RangeText(shards.back().first_expert, shards.back().experts),
                       " and another ", RangeText(first, count), ", which overlap in part"));
    }
    for (int expert = first; expert < first + count; ++expert) held.push_back(expert);
    shards.push_back({first, count, std::move(replicas)});
  }
  const int all = servers.front()->num_experts();
  if (std::ssize(held) == all || allow_partial) return shards;
  return absl::FailedPreconditionError(
      absl::StrCat("allow_partial: it is not set, and the servers hold only experts ",
                   RangesText(held), " of layer ", layer, "'s ", all));
}

void KeepOneKind(const Descriptions& servers, Shard& shard, std::string& numerics) {
  std::map<std::string, std::vector<std::size_t>> by_kind;
  for (const std::size_t i : shard.replicas) by_kind[servers[i]->numerics()].push_back(i);
  if (!by_kind.contains(numerics)) {
    const auto merit = [](const auto& kind) {
      return std::pair(!kind.first.starts_with("cpu"), kind.second.size());
    };
    numerics = std::ranges::max_element(by_kind, {}, merit)->first;
  }
  shard.replicas = std::move(by_kind[numerics]);
}

}  // namespace expertd
