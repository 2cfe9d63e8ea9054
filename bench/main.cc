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

ABSL_FLAG(std::string, preset,
          "qwen3-30b-a3b,qwen3-30b-a3b-fp8,mixtral-8x7b,deepseek-v3-fp8,gpt-oss-120b-mxfp4",
          "The layers to time: presets of expertd --demo, or shapes as H/I/E/K or H/I/E/K/S.");
ABSL_FLAG(std::string, tokens, "1,8,64,512,4096,16384", "The batch sizes.");
ABSL_FLAG(std::string, format, "",
          "BF16, F16, FP8_BLOCK, FP8_CHANNEL or MXFP4. By default a preset's own, or else BF16.");
ABSL_FLAG(double, skew, 0,
          "Leans routing towards the first experts: 0 is even, 1 is near a Zipf law.");
ABSL_FLAG(std::string, device, "auto", "cuda, cpu or auto.");
ABSL_FLAG(int, layers, 0,
          "Layers to rotate through, so that caches are cold. 0 is 2 on a GPU, 1 on a CPU.");
ABSL_FLAG(double, gpu_read_gbps, 3150,
          "For the floor: the GPU's read bandwidth. The default is an H100's.");
ABSL_FLAG(double, gpu_tflops, 794,
          "For the floor: its 16-bit matrix rate. The default is an H100's.");
ABSL_FLAG(double, gpu_fp8_tflops, 1500, "For the floor: its FP8 rate. The default is an H100's.");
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

absl::Status ApplyFormatFlag(Preset& preset) {
  const std::string name = absl::GetFlag(FLAGS_format);
  if (name.empty()) return absl::OkStatus();
  preset.spec.compute_type = preset.spec.router_type = name == "F16" ? DType::kF16 : DType::kBF16;
  for (const Format format :
       {Format::kPlain, Format::kFp8Block, Format::kFp8Channel, Format::kMxfp4}) {
    preset.format = format;
    if (FormatName(format, preset.spec.compute_type) == name) return absl::OkStatus();
  }
  return Invalid("there is no --format '", name, "'; see --help");
}

absl::StatusOr<Preset> ParsePreset(const std::string& name) {
  Preset preset;
  LayerSpec& spec = preset.spec;
  if (name.find('/') == std::string::npos) {
    EXPERTD_ASSIGN_OR_RETURN(preset, FindPreset(name));
    spec.shared_width = 0;  // As published figures have it.
  } else {
    EXPERTD_ASSIGN_OR_RETURN(auto sizes, ParseCounts(name, '/'));
    if (sizes.size() == 4) sizes.push_back(0);
    if (sizes.size() != 5) return Invalid("expected H/I/E/K or H/I/E/K/S, got '", name, "'");
    spec = {sizes[0], sizes[1], sizes[2], sizes[3], {.renormalize = true}};
    spec.shared_width = sizes[4];
  }
  EXPERTD_RETURN_IF_ERROR(ApplyFormatFlag(preset));
  EXPERTD_RETURN_IF_ERROR(Validate(spec));
  if (preset.format == Format::kMxfp4 &&
      (spec.hidden_size | spec.expert_width | spec.shared_width) % kMxfp4Group != 0) {
    return Invalid("MXFP4 needs H, I and S to be multiples of 32");
  }
  return preset;
}

// What a checkpoint takes for an expert of this width, with F32 or, for MXFP4, one-byte scales.
double ExpertBytes(const Preset& preset, int width) {
  if (width == 0) return 0;
  const MatrixShape shape = {width, preset.spec.hidden_size};
  const Encoding encoding = EncodingFor(preset.format, preset.spec.compute_type, shape);
  const int scale_bytes = IsFp8(preset.format) ? 4 : preset.format == Format::kMxfp4 ? 1 : 0;
  return 3.0 * static_cast<double>(encoding.BytesOf(shape) +
                                   scale_bytes * GridOf(shape, encoding.block).elements());
}

double WeightBytes(const Preset& preset, double experts) {
  return experts * ExpertBytes(preset, preset.spec.expert_width) +
         ExpertBytes(preset, preset.spec.shared_width);
}

// The time to read the touched experts once, or to do their arithmetic, whichever is longer.
double FloorUs(const Preset& preset, int tokens, double experts_touched) {
  const LayerSpec& spec = preset.spec;
  const double flops =
      6.0 * tokens * spec.hidden_size * (spec.top_k * spec.expert_width + spec.shared_width);
  const double tflops =
      absl::GetFlag(IsFp8(preset.format) ? FLAGS_gpu_fp8_tflops : FLAGS_gpu_tflops);
  return std::max(WeightBytes(preset, experts_touched) / absl::GetFlag(FLAGS_gpu_read_gbps) / 1e3,
                  flops / tflops / 1e6);
}

absl::Status RunPreset(const std::string& name, const std::vector<int>& batch_sizes,
                       std::ostream& csv) {
  EXPERTD_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(name));
  EXPERTD_ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(absl::GetFlag(FLAGS_device)));
  Backend& backend = *device.backend;
  const bool gpu = backend.device().starts_with("cuda");
  const int layers = absl::GetFlag(FLAGS_layers);
  const auto source = CreateDemoWeights(preset.spec,
                                        layers > 0 ? layers
                                        : gpu      ? 2
                                                   : 1,
                                        preset.format);
  const int most_tokens = std::ranges::max(batch_sizes);
  EXPERTD_RETURN_IF_ERROR(backend.Load(*source, {*source, source->layers(), most_tokens}, nullptr));

  const auto held = static_cast<double>(backend.footprint().layers.at(0));
  std::cout
      << absl::StrFormat(
             "%s on %s\na layer takes %.0f MB, %.3f times its experts' bytes; scratch, %d MB\n",
             name, backend.device(), held / 1e6,
             held / WeightBytes(preset, preset.spec.num_experts),
             backend.footprint().scratch / 1'000'000)
      << absl::StrFormat("%8s %12s %10s %8s %8s\n", "tokens", "us", "floor_us", "rel_err",
                         "experts");
  for (const int tokens : batch_sizes) {
    EXPERTD_ASSIGN_OR_RETURN(const Cell cell,
                             MeasureCell(backend, *source, tokens, absl::GetFlag(FLAGS_skew)));
    const std::string floor =
        gpu ? absl::StrFormat("%.1f", FloorUs(preset, tokens, cell.experts_touched)) : "";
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
