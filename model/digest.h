// Hashes of every byte of a model's MoE layers. Stripped checkpoints store them, so their values
// are part of that format.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "model/weight_source.h"

namespace expertd {

// By layer, a digest in parts, so that holders of different experts can be compared: first a hash
// of all that belongs to no routed expert, then one for each expert of a range. They cover codes,
// scales and zero points, however the tensors are named, stacked or sharded. The dtypes and the
// layer's options are left to the fingerprint.
using Digests = std::map<int, std::vector<std::uint64_t>>;

// Passes another source's weights on and hashes them as they go by, so that a server's digests are
// of the very bytes that it loaded, and cost no second read.
class HashingSource final : public WeightSource {
 public:
  // `source` must outlive it.
  explicit HashingSource(const WeightSource& source)
      : WeightSource(source.spec(), source.layers(), source.overrides()), source_(source) {}

  // Reads whatever of these layers and experts has not gone by. It asks `may_go_on` before each
  // such matrix, and stops at an error.
  absl::StatusOr<Digests> DigestsOf(std::span<const int> layers, ExpertRange experts,
                                    const std::function<absl::Status()>& may_go_on = nullptr) const;

  Encoding EncodingOf(MatrixId id) const override { return source_.EncodingOf(id); }
  absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override;
  absl::Status ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const override;
  absl::Status ReadZeroPoints(MatrixId id, MatrixShape block,
                              std::span<std::int8_t> out) const override;
  absl::StatusOr<float> ReadTensorScale(MatrixId id) const override;
  absl::StatusOr<std::string> Sample(MatrixId id) const override { return source_.Sample(id); }

 private:
  struct Hashes {
    std::optional<std::uint64_t> codes;
    std::optional<std::uint64_t> scales;
    std::optional<std::uint64_t> zero_points;
    std::optional<std::uint64_t> tensor_scale;
  };
  using Part = std::optional<std::uint64_t> Hashes::*;

  void Record(MatrixId id, Part part, std::span<const std::byte> bytes) const;
  Hashes HashesOf(MatrixId id) const;
  // Reads what is missing of them. `buffer` is room for the codes.
  absl::Status Complete(MatrixId id, std::vector<std::byte>& buffer) const;

  const WeightSource& source_;
  mutable Mutex mutex_;
  mutable std::map<MatrixId, Hashes> hashes_ ABSL_GUARDED_BY(mutex_);
};

// All that a caller knows a whole checkpoint by.
struct Identity {
  std::string fingerprint;
  std::map<int, std::string> digests;  // By layer, as DigestText.
};

// Reads every MoE weight. `may_go_on` is as above.
absl::StatusOr<Identity> Identify(const WeightSource& source,
                                  const std::function<absl::Status()>& may_go_on = nullptr);

// 16 hex digits that stand for all that one server holds: its checkpoint, which layers and experts,
// and their bytes.
std::string CombinedDigest(const std::string& fingerprint, ExpertRange experts,
                           const Digests& digests);

}  // namespace expertd
