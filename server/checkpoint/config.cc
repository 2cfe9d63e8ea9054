#include "server/checkpoint/config.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <system_error>

#include "base/status.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

bool IsCount(const Json& value) {
  return value.is_number_unsigned() &&
         value.get<std::uint64_t>() <= std::numeric_limits<int>::max();
}

}  // namespace

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) return Invalid(path.string(), ": ", std::generic_category().message(errno));
  try {
    Json json = Json::parse(file);
    if (json.is_object()) return json;
    return Invalid(path.string(), ": expected a JSON object, got ", json.type_name());
  } catch (const std::exception& error) {
    return Invalid(path.string(), ": ", error.what());
  }
}

template <typename Value, typename Predicate>
Value Config::Get(const char* key, Value fallback, const char* expected,
                  const Predicate& is_expected) {
  if (!Has(key)) return fallback;
  const Json& value = object_[key];
  if (is_expected(value)) return value.get<Value>();
  status_.Update(
      Invalid(key, " must be ", expected, ", got ",
              value.is_primitive() ? value.dump() : absl::StrCat("this ", value.type_name())));
  return fallback;
}

bool Config::Has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }

int Config::Integer(const char* key, int fallback) {
  return Get(key, fallback, "a whole number", IsCount);
}

int Config::Integer(std::initializer_list<const char*> keys, int fallback) {
  const auto* first = std::ranges::find_if(keys, [&](const char* key) { return Has(key); });
  if (first == keys.end()) return fallback;
  const int value = Integer(*first, fallback);
  for (const char* key : keys) {
    if (const int other = Integer(key, value); other != value) {
      status_.Update(Invalid(*first, " is ", value, " but ", key, " is ", other));
    }
  }
  return value;
}

bool Config::Flag(const char* key, bool fallback) {
  return Get(key, fallback, "true or false", [](const Json& value) { return value.is_boolean(); });
}

std::string Config::Text(const char* key, const std::string& fallback) {
  return Get(key, fallback, "a string", [](const Json& value) { return value.is_string(); });
}

std::vector<int> Config::Integers(const char* key) {
  return Get(key, std::vector<int>(), "a list of whole numbers", [](const Json& value) {
    return value.is_array() && std::all_of(value.begin(), value.end(), IsCount);
  });
}

}  // namespace expertd
