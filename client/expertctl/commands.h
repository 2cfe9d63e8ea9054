// The commands of expertctl.
#pragma once

#include <optional>
#include <ostream>
#include <string>

#include "absl/status/status.h"
#include "client/expertctl/load.h"
#include "expertd/client.h"

namespace expertd {

// A status of the client's, with its code in the message.
absl::Status FromServer(const Status& status);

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

// Writes the table to `out`, and to the file `csv` unless that is empty. Fails if any call did.
absl::Status LoadCommand(const ClientOptions& connection, const LoadPlan& plan,
                         const std::string& csv, std::ostream& out, std::ostream& progress);

}  // namespace expertd
