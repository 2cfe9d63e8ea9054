#include "model/checkpoint/config.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <iterator>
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

// Each gives null if `value` is of the second argument's kind, and otherwise that kind's name.
const char* Mismatch(const Json& value, int /*kind*/) {
  const bool count = value.is_number_unsigned() && std::in_range<int>(value.get<std::uint64_t>());
  return count ? nullptr : "a whole number";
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
    Json json =
        Json::parse(absl::StrReplaceAll(text, {{"Infinity", "1e308"}, {"NaN", "1e308"}}),
                    [](int depth, auto /*event*/, auto& /*value*/) { return depth <= kMostDepth; });
    if (json.is_object()) return json;
    return Invalid(path.string(), ": expected a JSON object, got ", json.type_name());
  } catch (const std::exception& error) {
    return Invalid(path.string(), ": ", error.what());
  }
}

bool Config::Has(const std::string& key) const {
  return object_.contains(key) && !object_[key].is_null();
}

std::vector<std::string> Config::Keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_.items()) keys.push_back(item.key());
  return keys;
}

template <typename Value>
Value Config::Get(const std::string& key, Value fallback) {
  if (!Has(key)) return fallback;
  const char* expected = Mismatch(object_[key], fallback);
  if (expected == nullptr) return object_[key].get<Value>();
  Refuse(key, expected);
  return fallback;
}

template int Config::Get(const std::string&, int);
template float Config::Get(const std::string&, float);
template bool Config::Get(const std::string&, bool);
template std::string Config::Get(const std::string&, std::string);
template std::vector<int> Config::Get(const std::string&, std::vector<int>);
template std::vector<std::string> Config::Get(const std::string&, std::vector<std::string>);
template Json Config::Get(const std::string&, Json);

int Config::GetAny(std::initializer_list<const char*> keys, int fallback) {
  const auto* first = std::ranges::find_if(keys, [&](const char* key) { return Has(key); });
  if (first == keys.end()) return fallback;
  const int value = Get(*first, fallback);
  for (const char* key : keys) {
    if (const int other = Get(key, value); other != value) {
      status_.Update(Invalid(*first, " is ", value, " but ", key, " is ", other));
    }
  }
  return value;
}

void Config::Expect(const std::string& key, const Json& value) {
  if (Has(key) && object_[key] != value) Refuse(key, value.dump() + ", as no other is implemented");
}

void Config::Require(const std::string& key) {
  if (!Has(key)) status_.Update(Invalid(key, " is required"));
}

void Config::Refuse(const std::string& key, const std::string& expected) {
  const Json& value = object_[key];
  status_.Update(
      Invalid(key, " must be ", expected, ", got ",
              value.is_primitive() ? value.dump() : absl::StrCat("this ", value.type_name())));
}

}  // namespace expertd
