#include "model/checkpoint/config.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <iterator>
#include <limits>
#include <string_view>
#include <system_error>
#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

// What lies deeper is dropped, since copying it would overflow the stack. No key is read there.
constexpr int kMostDepth = 32;

// As for a safetensors header. The index of a million tensors is about this large.
constexpr std::uintmax_t kMostBytes = 100'000'000;

constexpr const char* kFloatTag = "__float__";

// Python writes bare words, which are not JSON, for the numbers that are not finite.
std::string TagBareFloats(std::string_view text) {
  std::string tagged;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t length = 1;
    if (in_string && text.front() == '\\') length = 2;
    if (text.front() == '"') in_string = !in_string;
    bool is_word = false;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (in_string || !text.starts_with(word)) continue;
      is_word = true;
      length = word.size();
    }
    const std::string_view token = text.substr(0, length);
    if (is_word) {
      tagged += Json{{kFloatTag, token}}.dump();
    } else {
      tagged += token;
    }
    text.remove_prefix(token.size());
  }
  return tagged;
}

// Each gives null if `value` is of the second argument's kind, and otherwise that kind's name.
const char* Mismatch(const Json& value, int /*kind*/) {
  const bool count = value.is_number_unsigned() && std::in_range<int>(value.get<std::uint64_t>());
  return count ? nullptr : "a whole number";
}

const char* Mismatch(const Json& value, std::int64_t /*kind*/) {
  const bool wraps = value.is_number_unsigned() && value.get<std::int64_t>() < 0;
  return value.is_number_integer() && !wraps ? nullptr : "an integer";
}

const char* Mismatch(const Json& value, float /*kind*/) {
  return value.is_number() && std::isfinite(value.get<float>()) ? nullptr : "a finite number";
}

const char* Mismatch(const Json& value, bool /*kind*/) {
  return value.is_boolean() ? nullptr : "true or false";
}

const char* Mismatch(const Json& value, const std::string& /*kind*/) {
  return value.is_string() ? nullptr : "a string";
}

const char* Mismatch(const Json& value, const Json& /*kind*/) {
  return value.is_object() ? nullptr : "an object";
}

template <typename Element>
const char* Mismatch(const Json& value, const std::vector<Element>& /*kind*/) {
  const auto fits = [](const Json& element) { return Mismatch(element, Element()) == nullptr; };
  if (value.is_array() && std::all_of(value.begin(), value.end(), fits)) return nullptr;
  return std::is_integral_v<Element> ? "a list of whole numbers" : "a list of strings";
}

}  // namespace

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) return Invalid(path.string(), ": ", std::generic_category().message(errno));
  try {
    if (const std::uintmax_t bytes = std::filesystem::file_size(path); bytes > kMostBytes) {
      return Invalid(path.string(), ": expected at most ", kMostBytes, " bytes of JSON, got ",
                     bytes);
    }
    const std::string text(std::istreambuf_iterator<char>(file), {});
    Json json = Json::parse(TagBareFloats(text), [](int depth, auto /*event*/, auto& /*value*/) {
      return depth <= kMostDepth;
    });
    if (json.is_object()) return json;
    return Invalid(path.string(), ": expected a JSON object, got ", json.type_name());
  } catch (const std::exception& error) {
    return Invalid(path.string(), ": ", error.what());
  }
}

const std::string& Config::OwnKey(const std::string& key) const {
  const auto found = own_keys_.find(key);
  return found == own_keys_.end() ? key : found->second;
}

const Json& Config::At(const std::string& key) const {
  static const Json null;
  const auto found = object_.find(OwnKey(key));
  return found == object_.end() ? null : *found;
}

std::string Config::FirstOf(const std::vector<std::string>& keys) const {
  return *std::ranges::min_element(
      keys, {}, [&](const std::string& key) { return std::pair(!Has(key), !IsNull(key)); });
}

bool Config::Has(const std::string& key) const { return !At(key).is_null(); }

bool Config::IsNull(const std::string& key) const {
  return object_.contains(OwnKey(key)) && !Has(key);
}

bool Config::IsList(const std::string& key) const { return At(key).is_array(); }

std::vector<std::string> Config::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_.items()) keys.push_back(item.key());
  return keys;
}

template <typename Value>
Value Config::Get(const std::string& key, Value fallback) {
  keys_read_.insert(OwnKey(key));
  const bool is_bad_null = refuses_nulls_ && IsNull(key) && !nullable_keys_.contains(key);
  if (!Has(key) && !is_bad_null) return fallback;
  const char* expected = Mismatch(At(key), fallback);
  if (expected == nullptr) return At(key).get<Value>();
  Refuse(key, expected);
  return fallback;
}

template int Config::Get(const std::string&, int);
template std::int64_t Config::Get(const std::string&, std::int64_t);
template std::vector<std::int64_t> Config::Get(const std::string&, std::vector<std::int64_t>);
template float Config::Get(const std::string&, float);
template bool Config::Get(const std::string&, bool);
template std::string Config::Get(const std::string&, std::string);
template std::vector<int> Config::Get(const std::string&, std::vector<int>);
template std::vector<std::string> Config::Get(const std::string&, std::vector<std::string>);
template Json Config::Get(const std::string&, Json);

float Config::GetLimit(const std::string& key, float fallback) {
  const bool infinite = Has(key) && At(key) == Json{{kFloatTag, "Infinity"}};
  return infinite ? std::numeric_limits<float>::max() : Get(key, fallback);
}

std::vector<float> Config::GetLimits(const std::string& key) {
  keys_read_.insert(OwnKey(key));
  if (Has(key) && !IsList(key)) Refuse(key, "a list of numbers");
  std::vector<float> limits;
  for (const Json& limit : At(key)) {
    Config entry(Json{{OwnKey(key), limit}});
    limits.push_back(entry.GetLimit(OwnKey(key), 0));
    status_.Update(entry.status());
  }
  return limits;
}

void Config::RefuseLayerOverrides() {
  for (const Json& overrides : GetNullable("per_layer_config", Json::object())) {
    for (const std::string& key : keys_read_) {
      if (!overrides.contains(key) || overrides[key] == object_.value(key, Json())) continue;
      status_.Update(Invalid("per_layer_config sets ", key, ", which all MoE layers must share"));
    }
  }
}

void Config::Expect(const std::string& key, const Json& value) {
  if (Has(key) && At(key) != value) Refuse(key, value.dump() + ", as no other is implemented");
}

void Config::Require(const std::string& key) {
  if (!Has(key)) status_.Update(Invalid(OwnKey(key), " is required"));
}

void Config::Refuse(const std::string& key, const std::string& expected) {
  const Json& value = At(key);
  status_.Update(
      Invalid(OwnKey(key), " must be ", expected, ", got ",
              value.is_primitive() ? value.dump() : absl::StrCat("this ", value.type_name())));
}

}  // namespace expertd
