// expertd_bench: flags, and the table of results.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/program.h"
#include "base/status.h"
#include "bench/ceilings.h"
#include "bench/cell.h"
#include "kernels/devices/devices.h"
#include "model/demo.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// All but the first, which is a toy.
std::string ModelPresets() {
  const auto append = [](std::string* out, const Preset& preset) { out->append(preset.name); };
  return absl::StrJoin(std::span(kPresets).subspan(1), ",", append);
}

std::string FormatHelp() {
  const auto append = [](std::string* out, Format format) { out->append(InfoOf(format).name); };
  return absl::StrCat("One of ", absl::StrJoin(kFormats, ", ", append),
                      ". By default a preset's own, or else BF16.");
}

}  // namespace
}  // namespace expertd

ABSL_FLAG(std::string, preset, expertd::ModelPresets(),
          "The layers to time: presets of expertd --demo, or shapes as H/I/E/K or H/I/E/K/S. "
          "On a GPU, top-k and finalize time those kernels alone.");
ABSL_FLAG(std::string, tokens, "1,8,64,512,4096,16384", "The batch sizes.");
ABSL_FLAG(std::string, format, "", expertd::FormatHelp());
ABSL_FLAG(bool, squeeze, true,
          "Hold BF16 weights in 12 bits on a GPU, as the server does. Without, they take 16.");
ABSL_FLAG(double, skew, 0,
          "Leans routing towards the first experts: 0 is even, 1 is near a Zipf law.");
ABSL_FLAG(std::string, device, "auto", "cuda, cpu or auto.");
ABSL_FLAG(int, layers, 0,
          "Layers to rotate through, so that caches are cold. 0 is 2 to 8, by size, on a GPU, and "
          "1 on a CPU.");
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
  const auto* format = std::ranges::find(kFormats, name, FormatName);
  if (format == kFormats.end()) return Invalid("there is no --format '", name, "'; see --help");
  preset.format = *format;
  const bool f16 = InfoOf(*format).activations == DType::kF16;
  preset.spec.compute_type = preset.spec.router_type = f16 ? DType::kF16 : DType::kBF16;
  return absl::OkStatus();
}

absl::StatusOr<Preset> ParsePreset(const std::string& name) {
  Preset preset;
  LayerSpec& spec = preset.spec;
  if (name == "top-k") {
    EXPERTD_ASSIGN_OR_RETURN(const Preset deepseek, FindPreset("deepseek-v3-fp8"));
    spec = {128, 64, deepseek.spec.num_experts, deepseek.spec.top_k, deepseek.spec.router};
  } else if (name == "finalize") {
    spec = {.hidden_size = 4096,
            .expert_width = 64,
            .num_experts = 16,
            .top_k = 8,
            .output_norm = {true, 1e-8F, /*has_gain=*/true},
            .gain_before_output_norm = true};
  } else if (!name.contains('/')) {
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
  const int multiple = InfoOf(preset.format).input_multiple;
  for (const int size : {spec.hidden_size, spec.expert_width, spec.shared_width}) {
    if (size % multiple == 0) continue;
    return Invalid(FormatName(preset.format), " needs H, I and S to be multiples of ", multiple);
  }
  return preset;
}

// What a checkpoint takes for an expert of this width, with its scales.
double ExpertBytes(const Preset& preset, int width) {
  if (width == 0) return 0;
  const MatrixShape shape = {width, preset.spec.hidden_size};
  const Encoding encoding = EncodingFor(preset.format, shape);
  const std::int64_t scale_bytes = encoding.quantized() ? SizeOf(encoding.scale_type) : 0;
  return 3.0 * static_cast<double>(encoding.BytesOf(shape) +
                                   scale_bytes * GridOf(shape, encoding.block).elements());
}

double WeightBytes(const Preset& preset, double experts) {
  return experts * ExpertBytes(preset, preset.spec.expert_width) +
         ExpertBytes(preset, preset.spec.shared_width);
}

// The time to read the touched experts once, or to do their arithmetic, whichever is longer.
// `share_held` is the part of their bytes that the device keeps.
double FloorUs(const Ceilings& ceilings, const Preset& preset, int tokens, double experts_touched,
               double share_held) {
  const LayerSpec& spec = preset.spec;
  const double flops =
      6.0 * tokens * spec.hidden_size * (spec.top_k * spec.expert_width + spec.shared_width);
  return std::max(std::min(share_held, 1.0) * WeightBytes(preset, experts_touched) / ceilings.bytes,
                  flops / (HasFp8Activations(preset.format) ? ceilings.fp8_flops : ceilings.flops));
}

int LayersOf(const Preset& preset, bool gpu) {
  constexpr double kEnoughBytes = 5e9;
  if (absl::GetFlag(FLAGS_layers) > 0) return absl::GetFlag(FLAGS_layers);
  return gpu ? static_cast<int>(std::clamp(
                   kEnoughBytes / WeightBytes(preset, preset.spec.num_experts), 2.0, 8.0))
             : 1;
}

// Nothing, unless the device is a GPU.
absl::StatusOr<std::optional<Ceilings>> ReportCeilings() {
  EXPERTD_ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(absl::GetFlag(FLAGS_device)));
  std::cout << device.backend->device() << "\n";
#ifdef EXPERTD_WITH_CUDA
  if (device.backend->device().starts_with("cuda")) {
    EXPERTD_ASSIGN_OR_RETURN(const Ceilings ceilings, MeasureCeilings());
    std::cout << absl::StrFormat("ceilings: %.0f GB/s, %.0f TFLOP/s in BF16, %.0f in FP8\n",
                                 ceilings.bytes / 1e3, ceilings.flops / 1e6,
                                 ceilings.fp8_flops / 1e6);
    return ceilings;
  }
#endif
  return std::nullopt;
}

Timed TimedBy(const std::string& preset_name) {
  if (preset_name == "top-k") return Timed::kTopK;
  return preset_name == "finalize" ? Timed::kFinalize : Timed::kLayer;
}

absl::Status RunPreset(const std::string& name, const std::vector<int>& batch_sizes,
                       const std::optional<Ceilings>& ceilings, std::ostream& csv) {
  EXPERTD_ASSIGN_OR_RETURN(const Preset preset, ParsePreset(name));
  EXPERTD_ASSIGN_OR_RETURN(const OpenedDevice device, OpenDevice(absl::GetFlag(FLAGS_device)));
  Backend& backend = *device.backend;
  const Timed timed = TimedBy(name);
  if (timed != Timed::kLayer && !ceilings) {
    return Invalid(name, " can be timed alone only on a GPU");
  }
  const auto source =
      CreateDemoWeights(preset.spec, LayersOf(preset, ceilings.has_value()), preset.format);
  const int most_tokens = std::ranges::max(batch_sizes);
  Residency residency(*source, source->layers(), most_tokens);
  residency.squeezes = absl::GetFlag(FLAGS_squeeze);
  EXPERTD_RETURN_IF_ERROR(backend.Load(*source, residency, nullptr));

  const auto held = static_cast<double>(backend.footprint().layers.at(0));
  const double share_held = held / WeightBytes(preset, preset.spec.num_experts);
  std::cout << absl::StrFormat(
                   "\n%s: a layer takes %.0f MB, %.3f times its experts' bytes; scratch, %d MB\n",
                   name, held / 1e6, share_held, backend.footprint().scratch / 1'000'000)
            << absl::StrFormat("%8s %12s %10s %8s %8s\n", "tokens", "us", "floor_us", "rel_err",
                               "experts");
  for (const int tokens : batch_sizes) {
    EXPERTD_ASSIGN_OR_RETURN(
        const Cell cell, MeasureCell(backend, *source, tokens, absl::GetFlag(FLAGS_skew), timed));
    const std::string floor =
        ceilings && timed == Timed::kLayer
            ? absl::StrFormat("%.1f",
                              FloorUs(*ceilings, preset, tokens, cell.experts_touched, share_held))
            : "";
    std::cout << absl::StrFormat("%8d %12.1f %10s %8.4f %8.1f\n", tokens, cell.us, floor,
                                 cell.rel_err, cell.experts_touched)
              << std::flush;
    csv << absl::StrFormat("%s,%d,%.1f,%s,%.5f,\"%s\",%.1f,%s,%g\n", name, tokens, cell.us, floor,
                           cell.rel_err, backend.device(), cell.experts_touched,
                           FormatName(preset.format), absl::GetFlag(FLAGS_skew));
  }
  return absl::OkStatus();
}

absl::Status RunTable(const std::vector<std::string>& arguments) {
  if (!arguments.empty()) return Invalid("unexpected argument '", arguments[0], "'; see --help");
  EXPERTD_ASSIGN_OR_RETURN(const auto batch_sizes, ParseCounts(absl::GetFlag(FLAGS_tokens), ','));
  const std::string path = absl::GetFlag(FLAGS_csv);
  std::ofstream csv(path.empty() ? "/dev/null" : path);
  EXPERTD_ASSIGN_OR_RETURN(const auto ceilings, ReportCeilings());
  csv << "preset,tokens,us,floor_us,rel_err,device,experts_touched,format,skew\n";
  for (const absl::string_view name : absl::StrSplit(absl::GetFlag(FLAGS_preset), ',')) {
    if (csv) EXPERTD_RETURN_IF_ERROR(RunPreset(std::string(name), batch_sizes, ceilings, csv));
  }
  return csv.flush() ? absl::OkStatus() : Invalid("cannot write ", path);
}

}  // namespace
}  // namespace expertd

int main(int argc, char** argv) {
  return expertd::RunProgram("expertd_bench", expertd::kUsage, argc, argv, expertd::RunTable);
}
