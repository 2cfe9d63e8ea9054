// expertctl: flags and the choice of command.
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/time/time.h"
#include "base/program.h"
#include "base/status.h"
#include "client/expertctl/commands.h"
#include "tensor/dtype.h"

ABSL_FLAG(std::string, target, expertd::ClientOptions().target, "The server, as HOST:PORT.");
ABSL_FLAG(absl::Duration, timeout, absl::FromChrono(expertd::ClientOptions().timeout),
          "The deadline of a call, such as 500ms or 10m.");
ABSL_FLAG(absl::optional<int>, layer, absl::nullopt,
          "forward: the layer, numbered as in the checkpoint.");
ABSL_FLAG(std::string, input, "",
          "forward: safetensors with hidden_states and, where they apply, hidden_scales, "
          "router_input, router_logits, topk_ids and topk_weights.");
ABSL_FLAG(std::string, output, "",
          "forward: the safetensors file to write, with the tensor `output`.");
ABSL_FLAG(std::string, output_dtype, "",
          "forward: BF16, F16 or F32. By default, that of hidden_states; F32 for a partial sum.");
ABSL_FLAG(bool, return_routing, false,
          "forward: also write the topk_ids and topk_weights that were used.");
ABSL_FLAG(bool, routed_only, false,
          "forward: with topk_ids and topk_weights, run the routed experts alone.");
ABSL_FLAG(bool, allow_partial, false,
          "forward: accept a partial sum from a server that holds only some experts.");

namespace expertd {
namespace {

constexpr const char* kUsage = R"(Calls an expertd server.

  expertctl describe [--target=HOST:PORT]
      Prints what the server holds. Exits 0 only if it is ready.
  expertctl forward [--target=HOST:PORT] --layer=L --input=IN --output=OUT
      Runs one layer over a file of hidden states [..., H].)";

absl::Status Forward(const ClientOptions& connection) {
  const absl::optional<int> layer = absl::GetFlag(FLAGS_layer);
  const std::string dtype = absl::GetFlag(FLAGS_output_dtype);
  const ForwardFiles files = {.layer = layer.value_or(0),
                              .input = absl::GetFlag(FLAGS_input),
                              .output = absl::GetFlag(FLAGS_output),
                              .output_dtype = DTypeNamed(dtype),
                              .return_routing = absl::GetFlag(FLAGS_return_routing),
                              .routed_only = absl::GetFlag(FLAGS_routed_only),
                              .allow_partial = absl::GetFlag(FLAGS_allow_partial)};
  if (!layer || files.input.empty() || files.output.empty()) {
    return Invalid("forward needs --layer, --input and --output; see --help");
  }
  if (!dtype.empty() && !files.output_dtype) {
    return Invalid("--output_dtype must be BF16, F16 or F32, got '", dtype, "'");
  }
  return ForwardCommand(connection, files, std::cerr);
}

absl::Status RunCommand(const std::vector<std::string>& arguments) {
  if (arguments.size() > 1) return Invalid("unexpected argument '", arguments[1], "'; see --help");
  const std::string command = arguments.empty() ? "" : arguments[0];
  const ClientOptions connection = {
      .target = absl::GetFlag(FLAGS_target),
      .timeout = absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_timeout))};
  if (command == "describe") return DescribeCommand(connection, std::cout);
  if (command == "forward") return Forward(connection);
  return Invalid("expected the command describe or forward, got '", command, "'; see --help");
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  return expertd::RunProgram("expertctl", expertd::kUsage, argc, argv, expertd::RunCommand);
}
