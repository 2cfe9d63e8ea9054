#include "model/checkpoint/block_tensors.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/status.h"

namespace expertd {
namespace {

// What model classes call the parts that hold the decoder layers. A name begins with any number of
// these: none from AutoModel, and several from a multimodal model.
constexpr std::array kWrappers = {"model.",       "language_model.", "backbone.",
                                  "transformer.", "thinker.",        "llm."};

// Parts of a block that some families keep directly in the layer.
constexpr std::array kLooseParts = {"experts.", "router.", "shared_mlp."};

bool Consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::optional<int> ConsumeLayer(std::string_view& name) {
  const auto consume = [&](const char* wrapper) { return Consume(name, wrapper); };
  while (std::ranges::any_of(kWrappers, consume)) continue;
  if (!Consume(name, "layers.") && !Consume(name, "blocks.")) return std::nullopt;
  int layer = 0;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), layer);
  name.remove_prefix(end - name.data());
  if (error != std::errc() || !Consume(name, ".")) return std::nullopt;
  return layer;
}

std::string Renamed(const Renamings& renamings, std::string_view name) {
  for (const auto& [own, usual] : renamings) {
    if (Consume(name, own)) return usual + std::string(name);
  }
  return std::string(name);
}

}  // namespace

std::optional<PlaceInBlock> PlaceOf(const Architecture& architecture, std::string_view tensor) {
  const std::optional<int> layer = ConsumeLayer(tensor);
  if (!layer || !std::ranges::binary_search(architecture.layers, *layer)) return std::nullopt;
  const std::string renamed = Renamed(architecture.renamings, tensor);
  tensor = renamed;
  // transformers renames some blocks to "mlp". Beside a block with no name, that is a dense one.
  const bool in_block = !architecture.block.empty() &&
                        (Consume(tensor, architecture.block) || Consume(tensor, "mlp."));
  const auto begins = [&](const char* part) { return tensor.starts_with(part); };
  if (!in_block && std::ranges::none_of(kLooseParts, begins)) return std::nullopt;
  const bool of_router = begins("gate.") || begins("router.");
  if (of_router && architecture.OwnSpec(*layer).router.at_caller) return std::nullopt;
  return PlaceInBlock{*layer, std::string(tensor)};
}

absl::StatusOr<std::map<int, BlockTensors>> FindBlocks(const Architecture& architecture,
                                                       const TensorStore& store) {
  std::map<int, BlockTensors> blocks;
  for (const int layer : architecture.layers) blocks[layer] = {};
  for (const auto& [tensor, shard] : store.shard_of_tensor()) {
    const std::optional<PlaceInBlock> place = PlaceOf(architecture, tensor);
    if (!place) continue;
    const auto [entry, is_new] = blocks[place->layer].emplace(place->name, tensor);
    if (!is_new) return Invalid(entry->second, " and ", tensor, " are two names for one tensor");
  }
  return blocks;
}

}  // namespace expertd
