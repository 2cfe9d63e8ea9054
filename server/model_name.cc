#include "server/model_name.h"

#include <fstream>
#include <iomanip>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/text.h"

namespace expertd {
namespace {

namespace fs = std::filesystem;

// The cache has .../models--ORG--NAME/snapshots/COMMIT.
std::string NameInCache(const fs::path& folder) {
  for (fs::path path = folder; path.has_relative_path(); path = path.parent_path()) {
    const std::string repository = path.parent_path().filename();
    absl::string_view name = repository;
    if (path.filename() == "snapshots" && absl::ConsumePrefix(&name, "models--")) {
      return absl::StrReplaceAll(name, {{"--", "/"}});
    }
  }
  return {};
}

// The file holds ORG/NAME@COMMIT.
std::string NameOfDownload(const fs::path& folder) {
  constexpr int kLongest = 256;
  std::string claim;
  std::ifstream(folder / ".checkpoint") >> std::setw(kLongest) >> claim;
  return claim.contains('@') ? claim.substr(0, claim.find('@')) : "";
}

}  // namespace

std::string ModelName(const fs::path& folder) {
  std::error_code error;
  const fs::path real = fs::canonical(folder, error);
  std::string name = NameInCache(real);
  if (name.empty()) name = NameOfDownload(real);
  return OneLine(name.empty() ? real.filename().string() : name);
}

}  // namespace expertd
