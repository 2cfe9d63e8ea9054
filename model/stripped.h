// The layout of a stripped checkpoint, which lacks the routed experts and is for callers alone.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace expertd {

// In config.json, the key of the whole checkpoint's fingerprint. Version 1 has no other mark.
inline constexpr const char* kStrippedKey = "expertd_fingerprint";

inline constexpr int kStrippedVersion = 2;

// JSON with the keys "version", "fingerprint", "digests" and "moe_tensors". The last is the
// HashKeptTensors of the routers and shared experts, which ties them to the digests.
inline constexpr const char* kStrippedManifest = "expertd/manifest.json";

// Other programs look for weights beside config.json. Finding none, they fail, where they would
// otherwise make up the experts.
inline constexpr const char* kStrippedWeights = "expertd/model.safetensors";

// By name, a hash of the dtype, shape and bytes of these tensors of the stripped checkpoint.
absl::StatusOr<std::map<std::string, std::string>> HashKeptTensors(
    const std::filesystem::path& directory, const std::set<std::string>& names,
    const std::function<absl::Status()>& may_go_on = nullptr);

}  // namespace expertd
