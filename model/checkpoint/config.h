// Reading a checkpoint's JSON files.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"

namespace expertd {

// Reads a file that holds one JSON object, as Python writes it. The last of duplicate keys counts.
// Infinity and NaN become the objects that transformers writes for them.
absl::StatusOr<nlohmann::json> ReadJsonObject(const std::filesystem::path& path);

// Typed access to an object of config.json. An absent or null key gives the fallback. So does a
// value that is refused, and status() then names the first such key.
class Config {
 public:
  explicit Config(nlohmann::json object) : object_(std::move(object)) {}

  // From now on Get refuses a null, as transformers does for most keys.
  void RefuseNulls() { refuses_nulls_ = true; }
  void AllowNulls(std::initializer_list<std::string> keys) { nullable_keys_.insert(keys); }

  // From now on `key` stands for `own_key`, which is the one that errors name.
  void Redirect(const std::string& key, const std::string& own_key) { own_keys_[key] = own_key; }

  // The first of `keys` that has a value, or else the first that is null, or else the first.
  std::string FirstOf(const std::vector<std::string>& keys) const;

  bool Has(const std::string& key) const;  // False for a null.
  bool IsNull(const std::string& key) const;
  bool IsList(const std::string& key) const;
  std::vector<std::string> Keys() const;

  // Value is int (not negative), std::int64_t, float (finite), bool, std::string, a vector of
  // integers or of strings, or a nlohmann::json that is an object.
  template <typename Value>
  Value Get(const std::string& key, Value fallback);
  std::string Get(const std::string& key, const char* fallback) {
    return Get(key, std::string(fallback));
  }

  // For a key where null always means the same as absent.
  template <typename Value>
  Value GetNullable(const std::string& key, const Value& fallback) {
    return IsNull(key) ? fallback : Get(key, fallback);
  }

  // For an upper bound. Infinity gives the largest float.
  float GetLimit(const std::string& key, float fallback);

  // A list of them, in which a null is 0. Empty if the key is absent or null.
  std::vector<float> GetLimits(const std::string& key);

  // The value that the key's text stands for.
  template <typename Value>
  Value Choose(const std::string& key, Value fallback,
               const std::map<std::string, Value>& choices) {
    const auto found = choices.find(Get(key, ""));
    if (!Has(key)) return fallback;
    if (found != choices.end()) return found->second;
    const auto append_name = [](std::string* out, const auto& c) { out->append(c.first); };
    Refuse(key, "one of " + absl::StrJoin(choices, ", ", append_name));
    return fallback;
  }

  // For a key whose other values would change the result in a way that is not implemented.
  void Expect(const std::string& key, const nlohmann::json& value);

  void Require(const std::string& key);
  void Refuse(const std::string& key, const std::string& expected);

  // Refuses a per_layer_config that gives some layer another value for a key that has been read.
  void RefuseLayerOverrides();

  const absl::Status& status() const { return status_; }

 private:
  const std::string& OwnKey(const std::string& key) const;
  const nlohmann::json& At(const std::string& key) const;  // Null if it is absent.

  nlohmann::json object_;
  std::map<std::string, std::string> own_keys_;
  bool refuses_nulls_ = false;
  std::set<std::string> nullable_keys_;
  std::set<std::string> keys_read_;
  absl::Status status_;
};

}  // namespace expertd
