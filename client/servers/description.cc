#include "client/servers/description.h"

#include <google/protobuf/reflection.h>

#include <cstdint>
#include <string>

#include "client/info_fields.h"

namespace expertd {
namespace {

// A visitor for the lists of fields.
class FieldReader {
 public:
  explicit FieldReader(const v1::DescribeResponse& description) : message_(description) {}

  template <typename Member>
  void operator()(const char* name, Member& member) const {
    Read(v1::DescribeResponse::GetDescriptor()->FindFieldByName(name), member);
  }

 private:
  using Field = const google::protobuf::FieldDescriptor*;

  void Read(Field field, std::string& out) const { out = reflection_.GetString(message_, field); }
  void Read(Field field, int& out) const { out = reflection_.GetInt32(message_, field); }
  void Read(Field field, std::int64_t& out) const { out = reflection_.GetInt64(message_, field); }
  void Read(Field field, bool& out) const { out = reflection_.GetBool(message_, field); }
  void Read(Field field, DType& out) const {
    out = static_cast<DType>(reflection_.GetEnumValue(message_, field));
  }
  template <typename Element>
  void Read(Field field, std::vector<Element>& out) const {
    const auto elements = reflection_.GetRepeatedFieldRef<Element>(message_, field);
    out.clear();
    for (int i = 0; i < elements.size(); ++i) out.push_back(elements.Get(i));
  }

  const v1::DescribeResponse& message_;
  const google::protobuf::Reflection& reflection_ = *v1::DescribeResponse::GetReflection();
};

}  // namespace

void CopyFields(const v1::DescribeResponse& description, ModelInfo& info) {
  ForEachModelField(info, FieldReader(description));
}

void CopyFields(const v1::DescribeResponse& description, ServerInfo& info) {
  ForEachServerField(info, FieldReader(description));
}

}  // namespace expertd
