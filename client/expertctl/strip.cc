#include "client/expertctl/strip.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iterator>
#include <numeric>
#include <string_view>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "base/file_descriptor.h"
#include "base/status.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/tensor_store.h"
#include "model/digest.h"
#include "model/stripped.h"
#include "nlohmann/json.hpp"

namespace expertd {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kChunkBytes = 4 << 20;
// Several times the largest tokenizer.
constexpr std::uintmax_t kMostSmallFileBytes = 128 << 20;
constexpr std::array kWeightEndings = {".safetensors", ".index.json", ".bin",     ".pt",  ".pth",
                                       ".gguf",        ".h5",         ".msgpack", ".onnx"};

volatile std::sig_atomic_t interrupted = 0;

absl::Status ErrnoAbout(const fs::path& path) { return Invalid(path.string(), ": ", ErrnoText()); }

// Takes from `copy` the rights that `original` withholds from group and others, so that a private
// checkpoint stays private.
void KeepPrivate(const fs::path& original, const fs::path& copy) {
  const fs::perms withheld =
      ~fs::status(original).permissions() & (fs::perms::group_all | fs::perms::others_all);
  std::error_code no_modes;  // As on FAT.
  fs::permissions(copy, withheld, fs::perm_options::remove, no_modes);
}

using Append = std::function<absl::Status(std::span<const std::byte>)>;

// Makes the file's folder if need be. Once this succeeds, what `fill` appended is on the disk.
absl::Status WriteFile(const fs::path& path, const std::function<absl::Status(Append)>& fill) {
  fs::create_directories(path.parent_path());
  std::FILE* file = std::fopen(path.c_str(), "wbxe");
  if (file == nullptr) return ErrnoAbout(path);
  const absl::Cleanup close = [&] { static_cast<void>(std::fclose(file)); };
  EXPERTD_RETURN_IF_ERROR(fill([&](std::span<const std::byte> bytes) {
    if (interrupted != 0) return absl::CancelledError("interrupted");
    const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
    return written ? absl::OkStatus() : ErrnoAbout(path);
  }));
  return std::fflush(file) == 0 && fsync(fileno(file)) == 0 ? absl::OkStatus() : ErrnoAbout(path);
}

absl::Status WriteText(const fs::path& path, const std::string& text) {
  return WriteFile(path,
                   [&](const Append& append) { return append(std::as_bytes(std::span(text))); });
}

// `draft` already holds the weights.
absl::Status WriteManifest(const Model& whole, const Identity& identity, const fs::path& draft) {
  std::set<std::string> kept = whole.tensor_names;
  std::erase_if(kept, [&](const auto& name) { return whole.routed_tensor_names.contains(name); });
  nlohmann::ordered_json manifest = {{"version", kStrippedVersion},
                                     {"fingerprint", identity.fingerprint}};
  for (const auto& [layer, digest] : identity.digests) {
    manifest["digests"][std::to_string(layer)] = digest;
  }
  EXPERTD_ASSIGN_OR_RETURN(manifest["moe_tensors"], HashKeptTensors(draft, kept));
  return WriteText(draft / kStrippedManifest, manifest.dump(2) + "\n");
}

// The tokenizer, an adapter and the like, relative to `model`.
std::vector<fs::path> SmallFiles(const fs::path& model, std::ostream& out) {
  std::vector<fs::path> files;
  const auto follow = fs::directory_options::follow_directory_symlink;
  for (auto it = fs::recursive_directory_iterator(model, follow); it != end(it); ++it) {
    const std::string name = it->path().filename();
    const auto ends_with = [&](const char* ending) { return name.ends_with(ending); };
    if (name.starts_with('.')) {
      it.disable_recursion_pending();
    } else if (it->is_directory()) {
      continue;
    } else if (it.depth() == 0 && name.starts_with("adapter_model.")) {
      files.emplace_back(name);  // transformers applies it, so it is part of the model.
    } else if (std::ranges::any_of(kWeightEndings, ends_with)) {
      if (name.starts_with("adapter")) {
        out << "left out the adapter " << OneLine(it->path().string()) << "\n";
      }
    } else if (it->file_size() > kMostSmallFileBytes) {
      out << "left out " << OneLine(it->path().string()) << ", which is large\n";
    } else {
      files.push_back(it->path().lexically_relative(model));
    }
  }
  return files;
}

absl::Status CopySmallFile(const fs::path& model, const fs::path& name, const fs::path& draft,
                           const std::string& fingerprint) {
  std::ifstream file(model / name, std::ios::binary);
  if (!file) return ErrnoAbout(model / name);
  std::string text(std::istreambuf_iterator<char>(file), {});
  // As text, since Python's Infinity and the order of keys would not survive parsing.
  if (name == "config.json") {
    text.insert(text.find('{') + 1,
                absl::StrFormat("\n  \"%s\": \"%s\",", kStrippedKey, fingerprint));
  }
  EXPERTD_RETURN_IF_ERROR(WriteText(draft / name, text));
  for (fs::path part = name; !part.empty(); part = part.parent_path()) {
    KeepPrivate(model / part, draft / part);
  }
  return absl::OkStatus();
}

// Gathers the tensors that are not `dropped` from all the shards into the one file `path`.
absl::Status CopyTensors(const fs::path& model, const std::set<std::string>& dropped,
                         const fs::path& path) {
  EXPERTD_ASSIGN_OR_RETURN(const TensorStore store, TensorStore::Open(model));
  std::map<std::string, SafetensorsFile> shards;
  TensorList kept;
  for (const auto& [name, shard] : store.shard_of_tensor()) {
    if (dropped.contains(name)) continue;
    if (!shards.contains(shard)) {
      EXPERTD_ASSIGN_OR_RETURN(auto file, SafetensorsFile::Open(model / shard));
      shards.emplace(shard, std::move(file));
    }
    const auto& listed = shards.at(shard).listed();
    if (!listed.contains(name)) {
      return Invalid((model / shard).string(), ": the tensor ", name, " is missing");
    }
    kept.emplace_back(name, listed.at(name));
  }
  // The format allows no padding, and this order aligns every tensor for its dtype.
  std::ranges::sort(kept, {}, [](const auto& tensor) {
    return std::pair(-std::gcd(tensor.second.entry.bytes, 8), std::string_view(tensor.first));
  });

  return WriteFile(path, [&](const Append& append) {
    for (const auto& shard : shards) KeepPrivate(model / shard.first, path);
    const std::string header = SafetensorsHeader(kept);
    EXPERTD_RETURN_IF_ERROR(append(std::as_bytes(std::span(header))));
    std::vector<std::byte> buffer(kChunkBytes);
    for (const auto& [name, tensor] : kept) {
      const SafetensorsFile& shard = shards.at(store.shard_of_tensor().at(name));
      for (std::int64_t offset = 0; offset < tensor.entry.bytes; offset += kChunkBytes) {
        const auto chunk =
            std::span(buffer).first(std::min(kChunkBytes, tensor.entry.bytes - offset));
        EXPERTD_RETURN_IF_ERROR(shard.Read(tensor.entry, offset, chunk));
        EXPERTD_RETURN_IF_ERROR(append(chunk));
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status StripCommand(const fs::path& model, const fs::path& destination, std::ostream& out) {
  if (destination.empty()) return Invalid("OUT is empty; see --help");
  const fs::path folder = destination.has_filename() ? destination : destination.parent_path();
  if (fs::exists(fs::symlink_status(folder))) {
    return Invalid(folder.string(), " already exists; OUT must be a new folder");
  }
  EXPERTD_ASSIGN_OR_RETURN(const Model whole, OpenCheckpoint(model));
  const std::vector<fs::path> small_files = SmallFiles(model, out);
  EXPERTD_ASSIGN_OR_RETURN(const Identity identity, Identify(*whole.weights));

  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const auto before = std::signal(number, [](int /*number*/) { interrupted = 1; });
    if (before == SIG_IGN) static_cast<void>(std::signal(number, SIG_IGN));  // As under nohup.
  }
  const fs::path draft = absl::StrCat(folder.string(), ".partial-", getpid());
  if (mkdir(draft.c_str(), ACCESSPERMS) != 0) return ErrnoAbout(folder);
  const absl::Cleanup discard = [&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
  };
  KeepPrivate(model, draft);
  for (const fs::path& name : small_files) {
    EXPERTD_RETURN_IF_ERROR(CopySmallFile(model, name, draft, identity.fingerprint));
  }
  EXPERTD_RETURN_IF_ERROR(CopyTensors(model, whole.routed_tensor_names, draft / kStrippedWeights));
  EXPERTD_RETURN_IF_ERROR(WriteManifest(whole, identity, draft));
  // This fails if anything but an empty folder has taken the name meanwhile.
  if (std::rename(draft.c_str(), folder.c_str()) != 0) return ErrnoAbout(folder);
  out << absl::StrFormat("wrote %s: %.1f MB of weights, for servers with the fingerprint %s\n",
                         OneLine(folder.string()),
                         static_cast<double>(fs::file_size(folder / kStrippedWeights)) / 1e6,
                         identity.fingerprint);
  return absl::OkStatus();
}

}  // namespace expertd
