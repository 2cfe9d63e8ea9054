#include "client/servers/placement.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/ranges.h"

namespace expertd {
namespace {

bool IsCpu(const std::string& numerics) { return numerics.starts_with("cpu"); }

int EndOf(const Shard& shard) { return shard.first_expert + shard.experts; }

// Every run of the layer's experts that a server holds, by first expert.
std::vector<Shard> AllShards(const Descriptions& servers, int layer) {
  std::map<std::pair<int, int>, std::vector<std::size_t>> holders;
  for (std::size_t i = 0; i < servers.size(); ++i) {
    if (!std::ranges::contains(servers[i]->layers(), layer)) continue;
    holders[{servers[i]->first_expert(), servers[i]->experts_held()}].push_back(i);
  }
  std::vector<Shard> shards;
  shards.reserve(holders.size());
  for (auto& [run, replicas] : holders) {
    shards.push_back({run.first, run.second, std::move(replicas)});
  }
  return shards;
}

std::tuple<int, int, int> MeritOf(const Descriptions& servers, const std::vector<Shard>& shards) {
  const auto is_on_gpu = [&](std::size_t i) { return !IsCpu(servers[i]->numerics()); };
  int on_gpus = 0;
  for (const Shard& shard : shards) {
    if (std::ranges::any_of(shard.replicas, is_on_gpu)) on_gpus += shard.experts;
  }
  return {ExpertsOf(shards), on_gpus, -static_cast<int>(shards.size())};
}

std::vector<int> ExpertsIn(const std::vector<Shard>& shards) {
  std::set<int> experts;
  for (const Shard& shard : shards) {
    for (int expert = shard.first_expert; expert < EndOf(shard); ++expert) experts.insert(expert);
  }
  return {experts.begin(), experts.end()};
}

absl::Status OverlapError(const std::vector<Shard>& shards, int layer) {
  std::vector<std::string> runs;
  runs.reserve(shards.size());
  for (const Shard& shard : shards) runs.push_back(RangeText(shard.first_expert, shard.experts));
  return absl::FailedPreconditionError(
      absl::StrCat("layer ", layer, ": the servers hold experts ", absl::StrJoin(runs, ", "),
                   ", which overlap in part, and no set of them has each of these just once"));
}

}  // namespace

std::vector<int> LayersOf(const Descriptions& servers) {
  std::set<int> layers;
  for (const auto& server : servers) {
    layers.insert(server->layers().begin(), server->layers().end());
  }
  return {layers.begin(), layers.end()};
}

Split SplitOf(const std::vector<Shard>& shards) {
  Split split;
  for (const Shard& shard : shards) split.emplace_back(shard.first_expert, shard.experts);
  return split;
}

int ExpertsOf(const std::vector<Shard>& shards) {
  int experts = 0;
  for (const Shard& shard : shards) experts += shard.experts;
  return experts;
}

std::vector<Shard> BestShards(const Descriptions& servers, int layer) {
  const auto merit = [&](const std::vector<Shard>& shards) { return MeritOf(servers, shards); };
  // The empty set, and for each shard so far, the best set that ends with it.
  std::vector<std::vector<Shard>> sets(1);
  for (const Shard& shard : AllShards(servers, layer)) {
    std::vector<Shard> best;
    for (const std::vector<Shard>& set : sets) {
      const bool fits = !set.empty() && EndOf(set.back()) <= shard.first_expert;
      if (fits && merit(set) > merit(best)) best = set;
    }
    best.push_back(shard);
    sets.push_back(std::move(best));
  }
  return *std::ranges::max_element(sets, {}, merit);
}

absl::StatusOr<std::vector<Shard>> ShardsOf(const Descriptions& servers, int layer,
                                            bool allow_partial, const Split& kept) {
  const std::vector<Shard> all = AllShards(servers, layer);
  if (all.empty()) {
    return absl::NotFoundError(absl::StrCat(
        "no server holds layer ", layer, "; the layers held are ", RangesText(LayersOf(servers))));
  }
  const std::vector<int> held = ExpertsIn(all);
  std::vector<Shard> shards = all;
  std::erase_if(shards, [&](const Shard& shard) {
    return !std::ranges::contains(kept, std::pair(shard.first_expert, shard.experts));
  });
  if (ExpertsOf(shards) < std::ssize(held)) shards = BestShards(servers, layer);
  if (ExpertsOf(shards) < std::ssize(held)) return OverlapError(all, layer);
  const int experts = servers.front()->num_experts();
  if (std::ssize(held) == experts || allow_partial) return shards;
  return absl::FailedPreconditionError(
      absl::StrCat("allow_partial: it is not set, and the servers hold only experts ",
                   RangesText(held), " of layer ", layer, "'s ", experts));
}

void KeepOneKind(const Descriptions& servers, Shard& shard, std::string& numerics) {
  std::map<std::string, std::vector<std::size_t>> by_kind;
  for (const std::size_t i : shard.replicas) by_kind[servers[i]->numerics()].push_back(i);
  if (!by_kind.contains(numerics)) {
    const auto merit = [](const auto& kind) {
      return std::pair(!IsCpu(kind.first), kind.second.size());
    };
    numerics = std::ranges::max_element(by_kind, {}, merit)->first;
  }
  shard.replicas = std::move(by_kind[numerics]);
}

}  // namespace expertd
