// expertd_bench: flags, and the table of results.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/program.h"
#include "base/status.h"
#include "bench/cell.h"
#include "kernels/devices.h"
#include "server/checkpoint/demo.h"
#include "tensor/dtype.h"

ABSL_FLAG(std::string, preset, "qwen3-30b-a3b,mixtral-8x7b",
          "The layers to time: presets of expertd --demo, or shapes as H/I/E/K.");
ABSL_FLAG(std::string, tokens, "1,8,64,512,4096,16384", "The batch sizes.");
ABSL_FLAG(std::string, format, "BF16", "The weights' format: BF16 or F16.");
ABSL_FLAG(double, skew, 0,
          "Leans routing towards the first experts: 0 is even, 1 is near a Zipf law.");
ABSL_FLAG(std::string, device, "auto", "cuda, cpu or auto.");
ABSL_FLAG(int, layers, 0,
          "Layers to rotate through, so that caches are cold. 0 is 8 on a GPU, 1 on a CPU.");
ABSL_FLAG(double, gpu_read_gbps, 3150,
          "For the floor: the GPU's read bandwidth. The default is an H100's.");
ABSL_FLAG(double, gpu_tflops, 794,
          "For the floor: its 16-bit matrix rate. The default is an H100's.");
ABSL_FLAG(std::string, csv, "", "Also write the table to this file.");

namespace expertd {
namespace {

constexpr const char* kUsage =
    R"(Times one MoE layer, router included, after checking its output against the reference.

  expertd_bench [--preset=qwen3-30b-a3b] [--tokens=1,64] [--csv=FILE])";

absl::StatusOr<std::vector<int>> ParseCounts(const std::string& text, char separator) {
  std::vector<int> counts;
  for (const absl::string_view piece : absl::StrSplit(text, separator)) {
    if (!absl::SimpleAtoi(piece, &counts.emplace_back()) || counts.back() < 1 ||
        counts.back() > BatchBudget::kMaxTokens) {
      return Invalid("expected numbers from 1 to ", BatchBudget::kMaxTokens, ", got '", text, "'");
    }
  }
  return counts;
}

absl::StatusOr<LayerSpec> ParseSpec(const std::string& name) {
  LayerSpec spec;
  if (name.find('/') == std::string::npos) {
    EXPERTD_ASSIGN_OR_RETURN(const Preset preset, FindPreset(name));
    spec = preset.spec;
  } else {
    EXPERTD_ASSIGN_OR_RETURN(const auto sizes, ParseCounts(name, '/'));
    if (sizes.size() != 4) return Invalid("expected a shape as H/I/E/K, got '", name, "'");
    spec = {.hidden_size = sizes[0],
            .expert_width = sizes[1],
            .num_experts = sizes[2],
            .top_k = sizes[3],
            .renormalize = true};
  }
  const std::string format = absl::GetFlag(FLAGS_format);
  if (format != "BF16" && format != "F16")
    return Invalid("--format must be BF16 or F16, got '", format, "'");
  spec.compute_type = spec.router_type = format == "F16" ? DType::kF16 : DType::kBF16;
  EXPERTD_RETURN_IF_ERROR(Validate(spec));
  return spec;
}

// The time to read the touched experts once, or to do their arithmetic, whichever is longer.
double FloorUs(const LayerSpec& spec, int tokens, double experts_touched) {
  const double weights = 3.0 * spec.hidden_size * spec.expert_width;
  const double bytes = experts_touched * weights * static_cast<double>(SizeOf(spec.compute_type));
  const double flops = 2 * weights * tokens * spec.top_k;
  return std::max(bytes / absl::GetFlag(FLAGS_gpu_read_gbps) / 1e3,
                  flops / absl::GetFlag(FLAGS_gpu_tflops) / 1e6);
}

absl::Status RunPreset(const std::string& name, const std::vector<int>& batch_sizes,
                       std::ostream& csv) {
  EXPERTD_ASSIGN_OR_RETURN(const LayerSpec spec, ParseSpec(name));
  EXPERTD_ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(absl::GetFlag(FLAGS_device)));
  Backend& backend = *device.backend;
  const bool gpu = backend.device().starts_with("cuda");
  const int layers = absl::GetFlag(FLAGS_layers);
  const auto source = CreateDemoWeights(spec, layers > 0 ? layers : gpu ? 8 : 1);
  const BatchBudget budget = BatchBudget::For(spec, std::ranges::max(batch_sizes));
  EXPERTD_RETURN_IF_ERROR(backend.Load(*source, source->layers(), budget, nullptr));

  std::cout << name << " on " << backend.device() << "\n"
            << absl::StrFormat("%8s %12s %10s %8s %8s\n", "tokens", "us", "floor_us", "rel_err",
                               "experts");
  for (const int tokens : batch_sizes) {
    EXPERTD_ASSIGN_OR_RETURN(const Cell cell,
                             MeasureCell(backend, *source, tokens, absl::GetFlag(FLAGS_skew)));
    const std::string floor =
        gpu ? absl::StrFormat("%.1f", FloorUs(spec, tokens, cell.experts_touched)) : "";
    std::cout << absl::StrFormat("%8d %12.1f %10s %8.4f %8.1f\n", tokens, cell.us, floor,
                                 cell.rel_err, cell.experts_touched)
              << std::flush;
    csv << absl::StrFormat("%s,%d,%.1f,%s,%.5f,\"%s\",%.1f\n", name, tokens, cell.us, floor,
                           cell.rel_err, backend.device(), cell.experts_touched);
  }
  return absl::OkStatus();
}

absl::Status RunTable(const std::vector<std::string>& arguments) {
  if (!arguments.empty()) return Invalid("unexpected argument '", arguments[0], "'; see --help");
  EXPERTD_ASSIGN_OR_RETURN(const auto batch_sizes, ParseCounts(absl::GetFlag(FLAGS_tokens), ','));
  const std::string path = absl::GetFlag(FLAGS_csv);
  std::ofstream csv(path.empty() ? "/dev/null" : path);
  csv << "preset,tokens,us,floor_us,rel_err,device,experts_touched\n";
  for (const absl::string_view name : absl::StrSplit(absl::GetFlag(FLAGS_preset), ',')) {
    if (csv) EXPERTD_RETURN_IF_ERROR(RunPreset(std::string(name), batch_sizes, csv));
  }
  return csv.flush() ? absl::OkStatus() : Invalid("cannot write ", path);
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  return expertd::RunProgram("expertd_bench", expertd::kUsage, argc, argv, expertd::RunTable);
}
