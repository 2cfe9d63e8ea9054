#include "model/fingerprint.h"

#include <xxhash.h>

#include "base/digest_text.h"
#include "base/status.h"
#include "model/checkpoint/options.h"

namespace expertd {

absl::StatusOr<std::string> Fingerprint(const WeightSource& source) {
  XXH64_hash_t hash = 0;
  const auto mix = [&](const std::string& bytes) {
    hash = XXH64(bytes.data(), bytes.size(), hash);
  };
  mix(OptionsText(source.spec()));
  for (const int layer : source.layers()) {
    mix(absl::StrCat(layer));
    const LayerSpec spec = source.OwnSpec(layer);
    if (source.overrides().contains(layer)) mix(OptionsText(spec));
    for (const MatrixId id : MatricesOf(spec, layer)) {
      EXPERTD_ASSIGN_OR_RETURN(const std::string sample, source.Sample(id));
      mix(sample);
    }
  }
  return HashText(hash);
}

}  // namespace expertd
