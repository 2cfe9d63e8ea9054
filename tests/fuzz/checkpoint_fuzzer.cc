// Fuzzes the loading of a checkpoint, from its JSON texts to the values of its matrices.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "model/checkpoint/checkpoint.h"
#include "model/fingerprint.h"
#include "tests/fuzz/checkpoint_examples.h"

namespace expertd {
namespace {

class Folder {
 public:
  Folder() { Require(mkdtemp(path_.data()) != nullptr, "a temporary folder can be made"); }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path path() const { return path_; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "expertd-XXXXXX";
};

std::vector<std::string> PartsOf(const std::uint8_t* data, std::size_t size) {
  const std::string input(reinterpret_cast<const char*>(data), size);
  std::vector<std::string> parts =
      absl::StrSplit(input, absl::MaxSplits('\0', kCheckpointFiles.size()));
  parts.resize(kCheckpointFiles.size() + 1);
  return parts;
}

// Where a header's last tensor ends. A file of any other length would be refused at once.
std::size_t DataBytesOf(const std::string& header) {
  std::size_t bytes = 0;
  for (std::size_t at = header.find("data_offsets"); at != std::string::npos;
       at = header.find("data_offsets", at + 1)) {
    const std::size_t comma = header.find(',', at);
    if (comma == std::string::npos) break;
    bytes = std::max<std::size_t>(bytes, std::strtoull(&header[comma + 1], nullptr, 10));
  }
  return std::min<std::size_t>(bytes, kMostDataBytes);
}

void WriteFiles(const std::filesystem::path& folder, const std::vector<std::string>& parts) {
  std::string data = parts.back() + '\0';
  for (std::size_t i = 0; i < kCheckpointFiles.size(); ++i) {
    const std::filesystem::path path = folder / kCheckpointFiles[i];
    std::filesystem::remove(path);
    if (parts[i].empty()) continue;
    std::ofstream file(path, std::ios::binary);
    const bool shard = path.extension() == ".safetensors";
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{parts[i].size()});
    if (shard) file.write(length.data(), length.size());
    file << parts[i];
    const std::size_t data_bytes = shard ? DataBytesOf(parts[i]) : 0;
    while (data.size() < data_bytes) data += data;
    file << std::string_view(data).substr(0, data_bytes);
    Require(file.flush().good(), "the files can be written");
  }
}

// Reads as the backends do, into buffers of the exact size.
absl::Status ReadMatrix(const WeightSource& source, MatrixId id, Format format) {
  const MatrixShape shape = ShapeOf(source.spec(), id.role);
  const Encoding held = EncodingFor(format, shape);
  std::vector<std::byte> codes(held.BytesOf(shape));
  EXPERTD_RETURN_IF_ERROR(source.ReadAs(id, held.codes, codes));
  if (!held.quantized()) return absl::OkStatus();
  std::vector<float> scales(GridOf(shape, held.block).elements());
  std::vector<std::int8_t> zero_points(scales.size());
  EXPERTD_RETURN_IF_ERROR(source.ReadZeroPoints(id, held.block, zero_points));
  EXPERTD_RETURN_IF_ERROR(source.ReadTensorScale(id).status());
  return source.ReadScales(id, held.block, scales);
}

absl::Status ReadLayer(const WeightSource& source, int layer) {
  EXPERTD_RETURN_IF_ERROR(source.ReadParameters(layer).status());
  const PerGemm<Format> formats = source.FormatsOf(layer);
  for (const Gemm gemm : kGemms) {
    const int expert = IsRouted(gemm) ? source.spec().num_experts - 1 : 0;
    for (const Factor& factor : SpecOf(source.spec(), gemm).factors) {
      if (factor.bias) {
        EXPERTD_RETURN_IF_ERROR(source.ReadValues({layer, *factor.bias, expert}).status());
      }
      EXPERTD_RETURN_IF_ERROR(ReadMatrix(source, {layer, factor.weights, expert}, formats[gemm]));
    }
  }
  return absl::OkStatus();
}

absl::Status Open(const std::uint8_t* data, std::size_t size) {
  static const Folder folder;
  WriteFiles(folder.path(), PartsOf(data, size));
  EXPERTD_ASSIGN_OR_RETURN(const Model model, OpenCheckpoint(folder.path()));
  Require(Fingerprint(*model.weights).ok(), "a checkpoint that opens has a fingerprint");
  const absl::Status read = ReadLayer(*model.weights, model.weights->layers().back());
  Require(read.ok() || absl::StrContains(read.message(), " holds "),
          "only a scale's or a zero point's value can fail a checkpoint that opens");
  return absl::OkStatus();
}

}  // namespace
}  // namespace expertd

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  expertd::Dice dice(1);
  for (int trial = 0; trial < 50; ++trial) {
    const std::string input = ExampleCheckpoint(dice);
    const absl::Status status =
        expertd::Open(reinterpret_cast<const std::uint8_t*>(input.data()), input.size());
    expertd::Require(status.ok(), ("every example opens: " + status.ToString()).c_str());
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  expertd::Dice dice(seed);
  if (dice.OneIn(8)) return expertd::Emit(ExampleCheckpoint(dice), data, max_size);
  if (dice.OneIn(2)) return LLVMFuzzerMutate(data, size, max_size);
  std::vector<std::string> parts = expertd::PartsOf(data, size);
  std::string& chosen = parts[dice.Below(expertd::kCheckpointFiles.size())];
  std::string& text = chosen.empty() ? parts.front() : chosen;
  text = EditJson(text, dice);
  return expertd::Emit(absl::StrJoin(parts, std::string(1, '\0')), data, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  expertd::Open(data, size).IgnoreError();
  return 0;
}
