// The layout of a stripped checkpoint, which lacks the routed experts and is for callers alone.
#pragma once

namespace expertd {

// In config.json, the key of the whole checkpoint's fingerprint. Version 1 has no other mark.
inline constexpr const char* kStrippedKey = "expertd_fingerprint";

inline constexpr int kStrippedVersion = 2;

// JSON with the keys "version", "fingerprint" and "digests".
inline constexpr const char* kStrippedManifest = "expertd/manifest.json";

// Other programs look for weights beside config.json. Finding none, they fail, where they would
// otherwise make up the experts.
inline constexpr const char* kStrippedWeights = "expertd/model.safetensors";

}  // namespace expertd
