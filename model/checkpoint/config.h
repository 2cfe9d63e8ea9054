// Reading a checkpoint's JSON files.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"

namespace expertd {

// Reads a file that holds one JSON object, as Python writes it: Infinity and NaN become 1e308.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

// Typed access to an object of config.json. An absent or null key gives the fallback. So does a
// value that is refused, and status() then names the first such key.
class Config {
 public:
  explicit Config(nlohmann::json object) : object_(std::move(object)) {}

  bool Has(const std::string& key) const;
  std::vector<std::string> Keys() const;

  // Value is int (not negative), float, bool, std::string, a vector of ints or of strings, or a
  // nlohmann::json that is an object.
  template <typename Value>
  Value Get(const std::string& key, Value fallback);
  std::string Get(const std::string& key, const char* fallback) {
    return Get(key, std::string(fallback));
  }

  // The value under any of several spellings, which must agree.
  int GetAny(std::initializer_list<const char*> keys, int fallback);

  // The value that the key's text stands for.
  template <typename Value>
  Value Choose(const std::string& key, Value fallback,
               const std::map<std::string, Value>& choices) {
    if (!Has(key)) return fallback;
    const auto found = choices.find(Get(key, ""));
    if (found != choices.end()) return found->second;
    const auto append_name = [](std::string* out, const auto& c) { out->append(c.first); };
    Refuse(key, "one of " + absl::StrJoin(choices, ", ", append_name));
    return fallback;
  }

  // For a key whose other values would change the result in a way that is not implemented.
  void Expect(const std::string& key, const nlohmann::json& value);

  void Require(const std::string& key);
  void Refuse(const std::string& key, const std::string& expected);

  const absl::Status& status() const { return status_; }

 private:
  nlohmann::json object_;
  absl::Status status_;
};

}  // namespace expertd
