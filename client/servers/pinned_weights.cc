#include "client/servers/pinned_weights.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <vector>

#include "base/digest_text.h"
#include "base/status.h"

namespace expertd {

absl::StatusOr<PinnedWeights> PinnedWeights::From(const ClientOptions& options) {
  PinnedWeights pinned;
  pinned.fingerprint_ = options.fingerprint;
  for (const auto& [layer, text] : options.digests) {
    const auto parts = ParseDigest(text);
    if (!parts || parts->size() < 2) {
      return Invalid("digests: expected that of layer ", layer, " as Describe gives it, got \"",
                     OneLine(text.substr(0, 4 * kHashDigits)), "\"");
    }
    for (const auto [index, hash] : std::views::enumerate(*parts)) {
      pinned.parts_[{layer, index}] = hash;
    }
    pinned.experts_given_[layer] = static_cast<int>(parts->size()) - 1;
  }
  return pinned;
}

PinnedWeights::Parts PinnedWeights::PartsOf(const v1::DescribeResponse& server) {
  Parts parts;
  for (const v1::LayerDigest& digest : server.layer_digests()) {
    for (int i = 0; i < digest.parts_size(); ++i) {
      parts[{digest.layer(), i == 0 ? 0 : server.first_expert() + i}] = digest.parts(i);
    }
  }
  return parts;
}

std::string PinnedWeights::NameOf(PartId id) {
  const auto [layer, index] = id;
  if (index == 0) return absl::StrCat("the router or the shared weights of layer ", layer);
  return absl::StrCat("expert ", index - 1, " of layer ", layer);
}

std::optional<PinnedWeights::Mismatch> PinnedWeights::Compare(
    const v1::DescribeResponse& server) const {
  if (!fingerprint_.empty() && server.fingerprint() != fingerprint_) {
    return Mismatch{"fingerprint", absl::StrCat("the checkpoint ", server.fingerprint(),
                                                ", and this client uses ", OneLine(fingerprint_))};
  }
  const Parts held = PartsOf(server);
  for (const int layer : server.layers()) {
    if (parts_.contains({layer, 0}) && !held.contains({layer, 0})) {
      return Mismatch{"digest", "weights that it gives no digest of; upgrade it"};
    }
    const auto given = experts_given_.find(layer);
    if (given != experts_given_.end() && given->second != server.num_experts()) {
      return Mismatch{"digest", absl::StrCat("a layer ", layer, " of ", server.num_experts(),
                                             " experts, and this client's has ", given->second)};
    }
  }
  for (const auto& [id, hash] : held) {
    if (const auto pinned = parts_.find(id); pinned != parts_.end() && pinned->second != hash) {
      return Mismatch{"digest",
                      absl::StrCat("other weights than this client uses, in ", NameOf(id))};
    }
  }
  return std::nullopt;
}

bool PinnedWeights::Covers(const v1::DescribeResponse& server) const {
  const auto is_pinned = [&](const auto& part) { return parts_.contains(part.first); };
  return !fingerprint_.empty() && std::ranges::all_of(PartsOf(server), is_pinned);
}

absl::Status PinnedWeights::Adopt(std::span<const Server> servers) {
  const Server* first = nullptr;
  std::map<PartId, std::pair<std::uint64_t, const Server*>> seen;
  for (const Server& server : servers) {
    if (Compare(*server.description)) continue;
    if (first == nullptr) first = &server;
    if (server.description->fingerprint() != first->description->fingerprint()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "fingerprint: ", first->address, " holds the checkpoint ",
          first->description->fingerprint(), " and ", server.address, " holds ",
          server.description->fingerprint(), "; give the fingerprint of the one to use"));
    }
    for (const auto& [id, hash] : PartsOf(*server.description)) {
      const auto& [first_hash, holder] = seen.try_emplace(id, hash, &server).first->second;
      if (hash == first_hash) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          "digest: ", holder->address, " and ", server.address, " hold different weights in ",
          NameOf(id), "; take the wrong one away, or give the digests of the one to use"));
    }
  }
  if (first != nullptr) fingerprint_ = first->description->fingerprint();
  for (const auto& [id, sighting] : seen) parts_.emplace(id, sighting.first);
  return absl::OkStatus();
}

std::string PinnedWeights::DigestOf(int layer) const {
  std::vector<std::uint64_t> parts;
  const auto end = parts_.lower_bound({layer + 1, 0});
  for (auto part = parts_.lower_bound({layer, 0}); part != end; ++part) {
    parts.push_back(part->second);
  }
  return DigestText(parts);
}

}  // namespace expertd
