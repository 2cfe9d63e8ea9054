// Reading a checkpoint's JSON files.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace expertd {

// Reads a file that holds one JSON object.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

// Typed access to config.json. An absent or null key gives the fallback. So does a value of the
// wrong type, and status() then names the first such key.
class Config {
 public:
  explicit Config(nlohmann::json object) : object_(std::move(object)) {}

  bool Has(const char* key) const;
  int Integer(const char* key, int fallback);
  // The value under any of several spellings, which must agree.
  int Integer(std::initializer_list<const char*> keys, int fallback);
  bool Flag(const char* key, bool fallback);
  std::string Text(const char* key, const std::string& fallback);
  std::vector<int> Integers(const char* key);

  const absl::Status& status() const { return status_; }

 private:
  template <typename Value, typename Predicate>
  Value Get(const char* key, Value fallback, const char* expected, const Predicate& is_expected);

  nlohmann::json object_;
  absl::Status status_;
};

}  // namespace expertd
