// The commands of expertctl.
#pragma once

#include <optional>
#include <ostream>
#include <string>

#include "absl/status/status.h"
#include "expertd/client.h"

namespace expertd {

absl::Status DescribeCommand(const ClientOptions& connection, std::ostream& out);

struct ForwardFiles {
  int layer = 0;
  std::string input;
  std::string output;
  std::optional<DType> output_dtype;
  bool return_routing = false;
  bool routed_only = false;
  bool allow_partial = false;
};

absl::Status ForwardCommand(const ClientOptions& connection, const ForwardFiles& files,
                            std::ostream& out);

}  // namespace expertd
