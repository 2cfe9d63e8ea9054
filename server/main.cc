// expertd: the flags, and the Server that they ask for.
#include <algorithm>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/flags.h"
#include "base/host_limits.h"
#include "base/program.h"
#include "base/ranges.h"
#include "base/status.h"
#include "kernels/devices/devices.h"
#include "model/demo.h"
#include "server/lifecycle.h"
#include "server/model_name.h"
#include "server/server.h"

ABSL_FLAG(std::string, model, "",
          "A folder with config.json and safetensors, such as a Hugging Face snapshot.");
ABSL_FLAG(std::string, demo, "",
          "Random weights: " + expertd::PresetNames() + ". Plain --demo is small.");
ABSL_FLAG(std::string, device, "auto",
          "cuda, cpu, or auto: a Hopper GPU if there is one, else the CPU.");
ABSL_FLAG(std::string, layers, "",
          "Hold only the MoE layers in this inclusive range, such as 0-11 or 7.");
ABSL_FLAG(std::string, shard, "",
          "As I/N: hold only the I-th, from 0, of N even runs of the MoE layers.");
ABSL_FLAG(std::string, experts, "",
          "Hold only the experts in this inclusive range, such as 0-63. Outputs are partial sums.");
ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "The gRPC address. Port 0 takes any free port.");
ABSL_FLAG(std::string, local_listen, "",
          "Also a Unix socket, for this user's callers on this host. Their target is unix:PATH, "
          "and their tensors go through shared memory.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "The HTTP address of /metrics. An empty one turns it off.");
ABSL_FLAG(std::string, health_listen, "",
          "A plaintext gRPC address that serves health alone, for probes.");
ABSL_FLAG(std::string, tls_cert, "",
          "Mutual TLS: the server's certificate, in PEM. All three files are read again when they "
          "change.");
ABSL_FLAG(std::string, tls_key, "", "Mutual TLS: its key.");
ABSL_FLAG(std::string, tls_ca, "",
          "Mutual TLS: the authority that signed the callers' certificates.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Let --listen go beyond loopback, in plaintext and open to anyone.");
ABSL_FLAG(int, max_batch_tokens, 4096,
          "The most tokens in a batch. A larger request takes several.");
ABSL_FLAG(int, queue_mib, 1024,
          "Memory for calls in progress. When it is full, calls get UNAVAILABLE.");
ABSL_FLAG(absl::Duration, batch_timeout, absl::ZeroDuration(),
          "After a batch this long the device counts as lost. 0 takes 10s for a GPU and 10m for "
          "the CPU.");
ABSL_FLAG(absl::Duration, slow_call, absl::FromChrono(expertd::Metrics::Options().slow_call),
          "Log calls that take longer, one every 5 s at most.");
ABSL_FLAG(bool, expert_metrics, false, "Also count the routes to each expert of each layer.");
ABSL_FLAG(int, cpu_threads, 0, "Threads of the CPU backend. 0 takes one for each available core.");

namespace expertd {
namespace {

constexpr const char* kUsage =
    R"(Keeps a model's Mixture-of-Experts layers on a GPU, and runs them for gRPC callers.

  expertd --model=DIR [flags]
  expertd --demo[=PRESET] [flags])";

absl::StatusOr<Model> OpenModel() {
  const std::string directory = absl::GetFlag(FLAGS_model);
  const std::string demo = absl::GetFlag(FLAGS_demo);
  if (directory.empty() == demo.empty()) {
    return Invalid("give either --model=DIR or --demo; see --help");
  }
  if (demo.empty()) return OpenCheckpoint(directory);
  EXPERTD_ASSIGN_OR_RETURN(const Preset preset, FindPreset(demo));
  return Model{.family = "demo:" + demo,
               .weights = CreateDemoWeights(preset.spec, preset.num_layers, preset.format)};
}

// Those of the model's `numbers`, which are `what`, that lie in the flag's range.
absl::StatusOr<std::vector<int>> Select(const absl::Flag<std::string>& flag,
                                        std::vector<int> numbers, const char* what) {
  const std::string range = absl::GetFlag(flag);
  if (range.empty()) return numbers;
  const std::vector<std::string> ends = absl::StrSplit(range, '-');
  int first = 0;
  int last = 0;
  if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) ||
      !absl::SimpleAtoi(ends.back(), &last) || first > last) {
    return Invalid("--", flag.Name(), " must be a range like 0-11, or one number, got '", range,
                   "'");
  }
  const std::string all = RangesText(numbers);
  const bool past_the_end = last > numbers.back();
  std::erase_if(numbers, [&](int number) { return number < first || number > last; });
  if (!numbers.empty() && !past_the_end) return numbers;
  return Invalid("--", flag.Name(), "=", range, " does not suit this model, whose ", what, " are ",
                 all);
}

absl::StatusOr<std::vector<int>> SelectShard(const std::vector<int>& layers) {
  const std::string shard = absl::GetFlag(FLAGS_shard);
  if (shard.empty()) return Select(FLAGS_layers, layers, "MoE layers");
  if (!absl::GetFlag(FLAGS_layers).empty()) return Invalid("give either --shard or --layers");
  const std::vector<std::string> parts = absl::StrSplit(shard, '/');
  int index = 0;
  int count = 0;
  if (parts.size() != 2 || !absl::SimpleAtoi(parts[0], &index) ||
      !absl::SimpleAtoi(parts[1], &count) || index < 0 || index >= count ||
      count > std::ssize(layers)) {
    return Invalid("--shard must be I/N, with I from 0 to N-1 and N at most the model's ",
                   layers.size(), " MoE layers, got '", shard, "'");
  }
  const auto start = [&](int run) { return layers.begin() + run * std::ssize(layers) / count; };
  return std::vector(start(index), start(index + 1));
}

absl::Status SelectParts(const WeightSource& weights, Server::Options& options) {
  EXPERTD_ASSIGN_OR_RETURN(options.layers, SelectShard(weights.layers()));
  auto experts = std::views::iota(0, weights.spec().num_experts) | std::ranges::to<std::vector>();
  EXPERTD_ASSIGN_OR_RETURN(experts, Select(FLAGS_experts, experts, "experts"));
  options.experts = {experts.front(), static_cast<int>(experts.size())};
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Address>> OptionalAddress(const absl::Flag<std::string>& flag) {
  const std::string text = absl::GetFlag(flag);
  if (text.empty()) return std::optional<Address>();
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (address.ok()) return std::optional(*address);
  return Invalid(address.status().message(), "; --", flag.Name(), "= turns the port off");
}

absl::Status ReadPorts(Server::Options& options) {
  options.tls = {absl::GetFlag(FLAGS_tls_cert), absl::GetFlag(FLAGS_tls_key),
                 absl::GetFlag(FLAGS_tls_ca)};
  EXPERTD_ASSIGN_OR_RETURN(options.listen, Address::Parse(absl::GetFlag(FLAGS_listen)));
  EXPERTD_ASSIGN_OR_RETURN(const std::vector<Address> bound, options.listen.Resolve());
  if (!std::ranges::all_of(bound, &Address::IsLoopback) && options.tls.empty() &&
      !absl::GetFlag(FLAGS_allow_unauthenticated)) {
    return Invalid("other machines can reach --listen=", options.listen.Text(),
                   "; give --tls_cert, --tls_key and --tls_ca, or if your network protects the "
                   "port, --allow_unauthenticated");
  }
  if (const std::string path = absl::GetFlag(FLAGS_local_listen); !path.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(options.local_listen, Address::OfSocket(path));
  }
  EXPERTD_ASSIGN_OR_RETURN(options.metrics_listen, OptionalAddress(FLAGS_metrics_listen));
  EXPERTD_ASSIGN_OR_RETURN(options.health_listen, OptionalAddress(FLAGS_health_listen));
  return absl::OkStatus();
}

absl::StatusOr<Server::Options> ReadOptions() {
  Server::Options options;
  EXPERTD_RETURN_IF_ERROR(ReadPorts(options));
  if (absl::GetFlag(FLAGS_batch_timeout) != absl::ZeroDuration()) {
    EXPERTD_ASSIGN_OR_RETURN(options.batch_timeout,
                             DurationFlag(FLAGS_batch_timeout, absl::Milliseconds(10)));
  }
  EXPERTD_ASSIGN_OR_RETURN(options.metrics.slow_call,
                           DurationFlag(FLAGS_slow_call, absl::ZeroDuration()));
  options.metrics.per_expert = absl::GetFlag(FLAGS_expert_metrics);
  EXPERTD_ASSIGN_OR_RETURN(options.max_batch_tokens,
                           FlagInRange(FLAGS_max_batch_tokens, 1, BatchBudget::kMaxTokens));
  EXPERTD_ASSIGN_OR_RETURN(const std::int64_t queue_mib, FlagInRange(FLAGS_queue_mib, 1, 1 << 16));
  options.queue_bytes = queue_mib << 20;
  options.rpc_threads = std::clamp(AvailableCores() / 2, 1, 4);
  options.on_device_lost = RequestStop;
  return options;
}

absl::Status Serve(const std::vector<std::string>& arguments) {
  if (!arguments.empty()) {
    return Invalid("unexpected argument '", arguments[0],
                   "'; a preset goes as --demo=PRESET, and see --help");
  }
  EXPERTD_RETURN_IF_ERROR(PrepareProcess());
  EXPERTD_ASSIGN_OR_RETURN(Server::Options options, ReadOptions());
  EXPERTD_ASSIGN_OR_RETURN(const int cpu_threads, FlagInRange(FLAGS_cpu_threads, 0, 1024));
  EXPERTD_ASSIGN_OR_RETURN(Model model, OpenModel());
  const std::string folder = absl::GetFlag(FLAGS_model);
  options.model_name = folder.empty() ? model.family : ModelName(folder);
  EXPERTD_RETURN_IF_ERROR(SelectParts(*model.weights, options));
  EXPERTD_ASSIGN_OR_RETURN(OpenedDevice device,
                           OpenDevice(absl::GetFlag(FLAGS_device), cpu_threads));
  const Format format = model.weights->FormatsOf(options.layers[0])[Gemm::kUp];
  const std::string what =
      absl::StrCat("layers ", RangesText(options.layers), " of ", options.model_name,
                   folder.empty() ? "" : " (" + model.family + ")", " as ",
                   FormatName(device.backend->HeldAs(format)), " on ", device.backend->device(),
                   device.why_no_gpu.empty() ? "" : " (no GPU: " + device.why_no_gpu + ")");

  EXPERTD_ASSIGN_OR_RETURN(
      const auto server,
      Server::Listen(std::move(model), std::move(device.backend), std::move(options)));
  return LoadAndServe(*server, what);
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  // Abseil has no flags whose value is optional.
  std::string default_demo = "--demo=small";
  std::ranges::replace(std::span(argv, argc), std::string_view("--demo"), default_demo.data());
  return expertd::RunProgram("expertd", expertd::kUsage, argc, argv, expertd::Serve);
}
