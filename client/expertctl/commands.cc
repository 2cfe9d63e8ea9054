#include "client/expertctl/commands.h"

#include <algorithm>
#include <array>
#include <concepts>
#include <map>
#include <memory>
#include <sstream>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/host_limits.h"
#include "base/output_file.h"
#include "base/ranges.h"
#include "base/status.h"
#include "client/info_fields.h"
#include "client/optional_inputs.h"
#include "tensor/dtype.h"
#include "tensor/safetensors.h"

namespace expertd {
namespace {

// Owns the memory of the tensors that it makes.
class Tensors {
 public:
  MutableTensorView Make(DType dtype, const Shape& shape) {
    std::int64_t bytes = SizeOf(dtype);
    for (const std::int64_t extent : shape) bytes *= extent;
    memory_.push_back(std::make_unique_for_overwrite<std::byte[]>(bytes));
    return {.dtype = dtype, .shape = shape, .bytes = std::span(memory_.back().get(), bytes)};
  }

  absl::StatusOr<TensorView> Read(const SafetensorsFile& file, const std::string& name) {
    EXPERTD_ASSIGN_OR_RETURN(const SafetensorsFile::Entry entry, file.Find(name));
    if (const std::int64_t free = AvailableMemoryBytes(); entry.bytes > free) {
      return Invalid(name, ": ", DTypeText(entry.dtype), " ", ShapeText(entry.shape), " needs ",
                     entry.bytes, " bytes of memory, and ", free, " are free");
    }
    const MutableTensorView tensor = Make(entry.dtype, entry.shape);
    EXPERTD_RETURN_IF_ERROR(file.Read(entry, 0, tensor.bytes));
    return AsConst(tensor);
  }

 private:
  std::vector<std::unique_ptr<std::byte[]>> memory_;
};

absl::StatusOr<ForwardCall> ReadCall(const ForwardFiles& files, Tensors& tensors) {
  EXPERTD_ASSIGN_OR_RETURN(const auto file, SafetensorsFile::Open(files.input));
  ForwardCall call = {
      .layer = files.layer, .routed_only = files.routed_only, .allow_partial = files.allow_partial};
  EXPERTD_ASSIGN_OR_RETURN(call.hidden_states, tensors.Read(file, "hidden_states"));
  for (const std::string& name : file.Names()) {
    if (name == "hidden_states") continue;
    const auto* input = std::ranges::find(kOptionalInputs, name, &OptionalInput::name);
    if (input == kOptionalInputs.end()) {
      const auto append_name = [](std::string* out, const OptionalInput& i) {
        out->append(i.name);
      };
      return Invalid(files.input, ": the tensor ", name,
                     " will not be ignored; beside hidden_states a file may hold ",
                     absl::StrJoin(kOptionalInputs, ", ", append_name));
    }
    EXPERTD_ASSIGN_OR_RETURN(call.*input->tensor, tensors.Read(file, name));
  }
  return call;
}

std::string FieldText(const absl::AlphaNum& value) { return std::string(value.Piece()); }
std::string FieldText(std::same_as<bool> auto value) { return value ? "true" : "false"; }
std::string FieldText(DType dtype) { return DTypeText(dtype); }
std::string FieldText(const std::vector<int>& layers) { return RangesText(layers); }
std::string FieldText(const std::vector<std::string>& words) { return absl::StrJoin(words, ", "); }

}  // namespace

absl::Status FromServer(const Status& status) {
  return status.ok() ? absl::OkStatus() : absl::UnknownError(status.ToString());
}

absl::Status DescribeCommand(const ClientOptions& connection, std::ostream& out) {
  ModelInfo info;
  EXPERTD_RETURN_IF_ERROR(FromServer(Client(connection).Describe(info)));
  const auto line = [&](std::string_view name, const std::string& text) {
    out << absl::StrFormat("%-20s%s\n", std::string(name) + ":", OneLine(text));
  };
  ForEachModelField(info, [&](std::string_view name, const auto& value) {
    if (name == "first_expert") {
      line("experts", RangeText(info.first_expert, info.experts_held));
    } else if (name != "experts_held" && name != "options") {
      line(name, FieldText(value));
    }
  });
  line("missing_layers", info.missing_layers.empty() ? "none" : RangesText(info.missing_layers));
  if (info.servers.size() == 1) line("digest", info.servers.front().digest);
  absl::Status all_ready;
  for (const ServerInfo& server : info.servers) {
    all_ready.Update(About(server.address, FromServer(server.status)));
    if (info.servers.size() == 1 || !server.status.ok()) continue;
    if (!server.ignored_because.empty()) {
      line("server", absl::StrCat(server.address, " is ignored: ", server.ignored_because));
      continue;
    }
    line("server", absl::StrCat(server.address, " holds layers ", RangesText(server.layers),
                                ", experts ", RangeText(server.first_expert, server.experts_held),
                                ", on ", server.numerics));
  }
  return all_ready;
}

absl::Status ForwardCommand(const ClientOptions& connection, const ForwardFiles& files,
                            std::ostream& out) {
  Tensors tensors;
  EXPERTD_ASSIGN_OR_RETURN(ForwardCall call, ReadCall(files, tensors));
  const Client client(connection);
  ModelInfo info;
  EXPERTD_RETURN_IF_ERROR(FromServer(client.Describe(info)));

  const DType usual =
      DefaultOutputType(call.hidden_states.dtype, info.experts_held < info.num_experts);
  call.output = tensors.Make(files.output_dtype.value_or(usual), call.hidden_states.shape);
  std::map<std::string, TensorView> results = {{"output", AsConst(call.output)}};
  // With another hidden size and no ids, the call is about to be refused.
  if (Shape shape = call.output.shape; files.return_routing && !shape.empty() &&
                                       (shape.back() == info.hidden_size || call.topk_ids)) {
    shape.back() = info.top_k;
    if (call.topk_ids) shape = call.topk_ids->shape;
    call.routes_used = {tensors.Make(DType::kI32, shape), tensors.Make(DType::kF32, shape)};
    results["topk_ids"] = AsConst(call.routes_used->ids);
    results["topk_weights"] = AsConst(call.routes_used->weights);
  }
  ForwardStats stats;
  EXPERTD_RETURN_IF_ERROR(FromServer(client.Forward(call, &stats)));
  EXPERTD_RETURN_IF_ERROR(WriteSafetensors(files.output, results));
  out << absl::StrFormat("output: %s %s in %.3f ms (queue %.3f ms, compute %.3f ms)\n",
                         DTypeText(call.output.dtype), ShapeText(call.output.shape),
                         stats.round_trip_seconds * 1e3, stats.queue_seconds * 1e3,
                         stats.compute_seconds * 1e3);
  return absl::OkStatus();
}

absl::Status LoadCommand(const ClientOptions& connection, const LoadPlan& plan,
                         const std::string& csv, std::ostream& out, std::ostream& progress) {
  EXPERTD_ASSIGN_OR_RETURN(const LoadResult result, RunLoad(connection, plan, progress));
  const LoadTable table = Tabulate(result);
  PrintAligned(table, out);
  if (!csv.empty()) {
    std::ostringstream text;
    PrintCsv(table, text);
    out.flush();  // The file may be /dev/stdout.
    EXPERTD_RETURN_IF_ERROR(WriteOutputFile(csv, std::array{text.view()}));
  }
  std::vector<std::string> failed;
  for (const auto& [tokens, tally] : result.tallies) {
    for (const auto& [code, failures] : tally.failures) {
      failed.push_back(absl::StrCat(failures.count, " calls of ", tokens, " tokens failed with ",
                                    failures.last.ToString()));
    }
  }
  return failed.empty() ? absl::OkStatus() : absl::UnknownError(absl::StrJoin(failed, " | "));
}

}  // namespace expertd
