#include "model/stripped.h"

#include <xxhash.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/digest_text.h"
#include "base/status.h"
#include "tensor/safetensors.h"

namespace expertd {
namespace {

// Each chunk's hash seeds the next, so this size is part of the format.
constexpr std::int64_t kChunkBytes = 1 << 20;

}  // namespace

absl::StatusOr<std::map<std::string, std::string>> HashKeptTensors(
    const std::filesystem::path& directory, const std::set<std::string>& names,
    const std::function<absl::Status()>& may_go_on) {
  const std::filesystem::path path = directory / kStrippedWeights;
  EXPERTD_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(path));
  std::map<std::string, std::string> hashes;
  std::vector<std::byte> buffer(kChunkBytes);
  for (const std::string& name : names) {
    const auto listed = file.listed().find(name);
    if (listed == file.listed().end()) {
      return Invalid(path.string(), ": the tensor ", name, " is missing");
    }
    const SafetensorsFile::Entry& entry = listed->second.entry;
    const std::string type =
        absl::StrCat(listed->second.dtype, " ", absl::StrJoin(entry.shape, ","));
    std::uint64_t hash = XXH3_64bits(type.data(), type.size());
    for (std::int64_t offset = 0; offset < entry.bytes; offset += kChunkBytes) {
      const std::span chunk = std::span(buffer).first(std::min(kChunkBytes, entry.bytes - offset));
      if (may_go_on) EXPERTD_RETURN_IF_ERROR(may_go_on());
      EXPERTD_RETURN_IF_ERROR(file.Read(entry, offset, chunk));
      hash = XXH3_64bits_withSeed(chunk.data(), chunk.size(), hash);
    }
    hashes[name] = HashText(hash);
  }
  return hashes;
}

}  // namespace expertd
