// expertctl: flags and the choice of command.
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/time/time.h"
#include "base/flags.h"
#include "base/program.h"
#include "base/status.h"
#include "client/expertctl/commands.h"
#include "client/expertctl/strip.h"
#include "tensor/dtype.h"

ABSL_FLAG(std::string, target, expertd::ClientOptions().target,
          "The servers, as HOST:PORT[,HOST:PORT...]. Every address behind a name is used.");
ABSL_FLAG(std::string, fingerprint, "", "Use only servers that hold this checkpoint.");
ABSL_FLAG(std::string, tls_cert, "", "Mutual TLS: this client's certificate, in PEM.");
ABSL_FLAG(std::string, tls_key, "", "Mutual TLS: its key.");
ABSL_FLAG(std::string, tls_ca, "",
          "Mutual TLS: the authority that signed the servers' certificates.");
ABSL_FLAG(std::string, tls_server_name, "",
          "Mutual TLS: the name in the servers' certificates, if it is not the target's host.");
ABSL_FLAG(bool, unary, false, "Call Forward, and not ForwardStream.");
ABSL_FLAG(bool, stripes, true, "Spread a large call over several connections, in pieces.");
ABSL_FLAG(bool, retry, true, "Send a request again after a full queue or a lost server.");
ABSL_FLAG(absl::Duration, timeout, absl::FromChrono(expertd::ClientOptions().timeout),
          "The deadline of a call, such as 500ms or 10m.");
ABSL_FLAG(absl::optional<int>, layer, absl::nullopt,
          "The layer, numbered as in the checkpoint. For load, by default the first one held.");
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
ABSL_FLAG(int, callers, 1, "load: threads, each with its own connection.");
ABSL_FLAG(std::vector<std::string>, tokens, {"8"},
          "load: tokens in a call. Callers take the sizes of a list in turn.");
ABSL_FLAG(std::string, dtype, "BF16", "load: BF16, F16, F32 or F8_E4M3, for the hidden states.");
ABSL_FLAG(bool, walk, false, "load: each caller walks all the layers in order, from a random one.");
ABSL_FLAG(absl::Duration, pause, absl::ZeroDuration(),
          "load: a caller's time between a reply and its next call, such as 200us.");
ABSL_FLAG(double, rate, 0,
          "load: calls a second in all, at Poisson times whatever the replies do. With 0, each "
          "caller waits for its reply.");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(5),
          "load: the time measured, after a warm-up of a fifth as much.");
ABSL_FLAG(bool, shared_buffers, false,
          "load: keep tensors in memory that a unix: target uses in place.");
ABSL_FLAG(bool, check, false,
          "load: fail calls in which a row has other bits than it had before the load.");
ABSL_FLAG(std::string, csv, "", "load: also write the table to this file.");

namespace expertd {
namespace {

constexpr const char* kUsage = R"(Calls an expertd server.

  expertctl describe [--target=HOST:PORT]
      Prints what the servers hold, and which layers lack a server. Exits 0 only if all are ready.
  expertctl forward [--target=HOST:PORT] --layer=L --input=IN --output=OUT
      Runs one layer over a file of hidden states [..., H].
  expertctl load [--target=HOST:PORT] [--callers=N] [--tokens=T] [--walk] [--rate=R]
      Sends random calls, and prints their throughput and latency.
  expertctl strip MODEL OUT
      Copies a checkpoint to the new folder OUT without its routed experts, for callers to load.)";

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

absl::Status Load(const ClientOptions& connection) {
  LoadPlan plan = {.walk = absl::GetFlag(FLAGS_walk),
                   .check = absl::GetFlag(FLAGS_check),
                   .shared_buffers = absl::GetFlag(FLAGS_shared_buffers)};
  if (const absl::optional<int> layer = absl::GetFlag(FLAGS_layer)) plan.layer = *layer;
  EXPERTD_ASSIGN_OR_RETURN(plan.callers, FlagInRange(FLAGS_callers, 1, 4096));
  EXPERTD_ASSIGN_OR_RETURN(plan.rate, FlagInRange(FLAGS_rate, 0.0, 1e7));
  EXPERTD_ASSIGN_OR_RETURN(plan.pause, DurationFlag(FLAGS_pause, absl::ZeroDuration()));
  EXPERTD_ASSIGN_OR_RETURN(plan.duration, DurationFlag(FLAGS_duration, absl::Milliseconds(1)));
  plan.warmup = plan.duration / 5;
  for (const std::string& text : absl::GetFlag(FLAGS_tokens)) {
    int& tokens = plan.tokens.emplace_back();
    if (!absl::SimpleAtoi(text, &tokens) || tokens < 1 || tokens > 1 << 20) {
      return Invalid("--tokens must be numbers from 1 to ", 1 << 20, ", got '", text, "'");
    }
  }
  if (plan.tokens.empty() || std::ssize(plan.tokens) > plan.callers) {
    return Invalid("--tokens must give from one size to one for each of --callers=", plan.callers);
  }
  const std::string dtype = absl::GetFlag(FLAGS_dtype);
  plan.dtype = DTypeNamed(dtype).value_or(DType::kU8);
  if (!IsFloat(plan.dtype) && plan.dtype != DType::kF8E4M3) {
    return Invalid("--dtype must be BF16, F16, F32 or F8_E4M3, got '", dtype, "'");
  }
  if (plan.walk && plan.layer) return Invalid("give either --walk or --layer");
  if (plan.rate > 0 && plan.pause.count() > 0) return Invalid("give either --rate or --pause");
  return LoadCommand(connection, plan, absl::GetFlag(FLAGS_csv), std::cout, std::cerr);
}

absl::Status RunCommand(const std::vector<std::string>& arguments) {
  const std::string command = arguments.empty() ? "" : arguments[0];
  if (command == "strip") {
    if (arguments.size() != 3) return Invalid("strip needs MODEL and OUT; see --help");
    return StripCommand(arguments[1], arguments[2], std::cout);
  }
  if (arguments.size() > 1) return Invalid("unexpected argument '", arguments[1], "'; see --help");
  const ClientOptions connection = {
      .target = absl::GetFlag(FLAGS_target),
      .timeout = absl::ToChronoMilliseconds(absl::GetFlag(FLAGS_timeout)),
      .fingerprint = absl::GetFlag(FLAGS_fingerprint),
      .tls = {absl::GetFlag(FLAGS_tls_cert), absl::GetFlag(FLAGS_tls_key),
              absl::GetFlag(FLAGS_tls_ca)},
      .tls_server_name = absl::GetFlag(FLAGS_tls_server_name),
      .retry = absl::GetFlag(FLAGS_retry),
      .streams = !absl::GetFlag(FLAGS_unary),
      .stripes = absl::GetFlag(FLAGS_stripes)};
  if (command == "describe") return DescribeCommand(connection, std::cout);
  if (command == "forward") return Forward(connection);
  if (command == "load") return Load(connection);
  const std::vector<std::string> commands = {"describe", "forward", "load", "strip"};
  const std::string closest = ClosestTo(command, commands);
  return Invalid("expected the command describe, forward, load or strip, got '", command, "'; ",
                 closest.empty() ? "see --help" : "did you mean " + closest + "?");
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  return expertd::RunProgram("expertctl", expertd::kUsage, argc, argv, expertd::RunCommand);
}
