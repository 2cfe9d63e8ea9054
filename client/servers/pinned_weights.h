// The weights that a client uses: those that its options name, and beyond that those first seen.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "client/servers/description.h"
#include "expertd/client.h"

namespace expertd {

// A pin is never changed or dropped, so a client never moves from one set of weights to another.
class PinnedWeights {
 public:
  struct Server {
    std::string address;
    Description description;
  };

  // How a server's weights differ from the pinned ones.
  struct Mismatch {
    const char* field;  // "fingerprint" or "digest".
    std::string holds;  // Completes "it holds".
  };

  static absl::StatusOr<PinnedWeights> From(const ClientOptions& options);

  // Empty until one is given or seen.
  const std::string& fingerprint() const { return fingerprint_; }

  // Pins what is new of those servers that agree with the pins so far. If two of them differ in it,
  // there is no telling which is meant: then it pins nothing, and names the two.
  absl::Status Adopt(std::span<const Server> servers);

  std::optional<Mismatch> Compare(const v1::DescribeResponse& server) const;

  // Whether all that the server holds is pinned.
  bool Covers(const v1::DescribeResponse& server) const;

  // The layer's pinned parts, as text.
  std::string DigestOf(int layer) const;

 private:
  // A layer, and an index into its digest: 0 for what belongs to no routed expert, and then one for
  // each expert.
  using PartId = std::pair<int, int>;
  using Parts = std::map<PartId, std::uint64_t>;

  static Parts PartsOf(const v1::DescribeResponse& server);
  static std::string NameOf(PartId id);

  std::string fingerprint_;
  Parts parts_;
  std::map<int, int> experts_given_;  // How many each of the options' digests covers, by layer.
};

}  // namespace expertd
