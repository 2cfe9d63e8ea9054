#include "tensor/safetensors.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>
#include <utility>

#include "base/file_descriptor.h"
#include "base/output_file.h"
#include "base/status.h"
#include "nlohmann/json.hpp"
#include "tensor/dtype.h"

namespace expertd {
namespace {

using Json = nlohmann::json;
using Event = Json::parse_event_t;

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxHeaderDepth = 3;                      // Tensor, field, element.

absl::Status ErrnoStatus() { return Invalid(ErrnoText()); }

// Nothing unless it is a list of counts. The library itself would cast any number.
std::optional<Shape> Counts(const Json& list) {
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && std::in_range<std::int64_t>(value.get<std::uint64_t>());
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) return std::nullopt;
  return list.get<Shape>();
}

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::filesystem::path& path) {
  SafetensorsFile file;
  file.path_ = path.string();
  file.file_.reset(std::fopen(path.c_str(), "rbe"));
  EXPERTD_RETURN_IF_ERROR(About(file.path_, file.file_ ? file.ReadHeader() : ErrnoStatus()));
  return file;
}

absl::Status SafetensorsFile::ReadHeader() {
  if (fstat(fileno(file_.get()), &opened_) != 0) return ErrnoStatus();
  std::array<char, kLengthBytes> start = {};
  EXPERTD_RETURN_IF_ERROR(ReadAt(0, std::as_writable_bytes(std::span(start))));
  if (std::string_view(start.data(), start.size()) == "version ") {
    return Invalid("this is a Git LFS pointer, not the data; run `git lfs pull`");
  }
  const auto length = std::bit_cast<std::uint64_t>(start);
  if (length > kMaxHeaderBytes ||
      static_cast<std::int64_t>(length) > opened_.st_size - kLengthBytes) {
    return Invalid("truncated, or not a safetensors file: it claims a header of ", length,
                   " bytes, and has ", opened_.st_size);
  }
  std::string text(length, '\0');
  EXPERTD_RETURN_IF_ERROR(ReadAt(kLengthBytes, std::as_writable_bytes(std::span(text))));

  const std::int64_t data_start = kLengthBytes + std::ssize(text);
  const std::int64_t data_bytes = opened_.st_size - data_start;
  const auto list = [&](const std::string& name, const Json& fields) {
    const std::optional<Shape> offsets = Counts(fields.at("data_offsets"));
    const std::optional<Shape> shape = Counts(fields.at("shape"));
    if (!shape || !offsets || offsets->size() != 2) {
      return Invalid("damaged: ", name,
                     " needs a shape and two data_offsets, all whole numbers below 2^63");
    }
    const std::int64_t begin = offsets->front();
    const std::int64_t end = offsets->back();
    if (end < begin || end > data_bytes) {
      return Invalid("truncated or damaged: ", name, " lies at bytes ", begin, " to ", end,
                     ", and the file has ", data_bytes, " bytes of data");
    }
    tensors_[name] = {
        .dtype = fields.at("dtype").get<std::string>(),
        .entry = {.shape = *shape, .offset = data_start + begin, .bytes = end - begin}};
    return absl::OkStatus();
  };
  // Each tensor is listed and dropped as it ends: the parser would go over all that it had kept.
  absl::Status status;
  std::string name;
  const auto keep = [&](int depth, Event event, const Json& value) {
    if (depth != 1) return depth <= kMaxHeaderDepth;
    if (event == Event::key) name = value;
    if (event == Event::key || event == Event::object_start || event == Event::array_start) {
      return true;
    }
    if (name != "__metadata__") status.Update(list(name, value));
    return false;
  };
  try {
    if (!Json::parse(text, keep).is_object()) {
      return Invalid("not a safetensors header: expected a JSON object");
    }
  } catch (const Json::exception& error) {
    return Invalid("not a safetensors header: ", error.what());
  }
  return status.ok() ? CheckCoverage(data_start) : status;
}

// Bytes that were added to a file's middle show only as bytes left over at its end.
absl::Status SafetensorsFile::CheckCoverage(std::int64_t data_start) const {
  std::vector<std::tuple<std::int64_t, std::int64_t, const std::string*>> extents;
  extents.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) {
    extents.emplace_back(tensor.entry.offset, tensor.entry.bytes, &name);
  }
  std::ranges::sort(extents);
  std::int64_t covered = data_start;
  for (const auto& [offset, bytes, name] : extents) {
    if (offset != covered) {
      return Invalid("damaged: ", *name, " begins at byte ", offset - data_start,
                     " of the data, and the tensors before it end at ", covered - data_start);
    }
    covered += bytes;
  }
  if (covered == opened_.st_size) return absl::OkStatus();
  return Invalid("damaged: its tensors take ", covered - data_start, " bytes, and the file has ",
                 opened_.st_size - data_start, " bytes of data");
}

absl::Status SafetensorsFile::CheckUnchanged() const {
  struct stat now = {};
  if (fstat(fileno(file_.get()), &now) != 0) return About(path_, ErrnoStatus());
  const auto same = [](const timespec& a, const timespec& b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
  };
  // A writer can restore the modification time, but not the status change time. That one also
  // moves when the file gains or loses a name.
  const bool relinked = now.st_nlink != opened_.st_nlink;
  if (now.st_size == opened_.st_size && same(now.st_mtim, opened_.st_mtim) &&
      (relinked || same(now.st_ctim, opened_.st_ctim))) {
    return absl::OkStatus();
  }
  return Invalid(path_, ": the file changed while it was being read");
}

std::vector<std::string> SafetensorsFile::Names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, listed] : tensors_) names.push_back(name);
  return names;
}

absl::StatusOr<SafetensorsFile::Entry> SafetensorsFile::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return Invalid(path_, ": the tensor ", name, " is missing");
  const std::string subject = absl::StrCat(path_, ": ", name);
  const std::optional<DType> dtype = DTypeNamed(found->second.dtype);
  if (!dtype) return Invalid(subject, ": the dtype ", found->second.dtype, " is not supported");
  Entry entry = found->second.entry;
  entry.dtype = *dtype;
  EXPERTD_RETURN_IF_ERROR(About(subject, CheckByteCount(entry.dtype, entry.shape, entry.bytes)));
  return entry;
}

absl::Status SafetensorsFile::Read(const Entry& entry, std::int64_t offset,
                                   std::span<std::byte> out) const {
  if (offset < 0 || std::ssize(out) > entry.bytes - offset) {
    return Invalid(path_, ": cannot read ", out.size(), " bytes at ", offset, " of a tensor of ",
                   entry.bytes);
  }
  const absl::Status read = ReadAt(entry.offset + offset, out);
  EXPERTD_RETURN_IF_ERROR(CheckUnchanged());  // After the read: a write sets the times first.
  return About(path_, read);
}

absl::Status SafetensorsFile::ReadAt(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(fileno(file_.get()), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoStatus();
    if (count == 0) return Invalid("truncated: the file ends at byte ", offset);
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

std::string SafetensorsHeader(const TensorList& tensors) {
  auto header = Json::object();
  std::int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.entry.shape},
                    {"data_offsets", {offset, offset + tensor.entry.bytes}}};
    offset += tensor.entry.bytes;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // Aligns the data, as other writers do.
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  return std::string(length.data(), length.size()) + text;
}

absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const std::map<std::string, TensorView>& tensors) {
  TensorList list;
  for (const auto& [name, tensor] : tensors) {
    list.push_back(
        {name,
         {DTypeText(tensor.dtype), {.shape = tensor.shape, .bytes = std::ssize(tensor.bytes)}}});
  }

  const std::string header = SafetensorsHeader(list);
  std::vector<std::string_view> parts = {header};
  for (const auto& [name, tensor] : tensors) {
    parts.emplace_back(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  return WriteOutputFile(path, parts);
}

}  // namespace expertd
