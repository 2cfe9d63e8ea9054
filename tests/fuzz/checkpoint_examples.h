// Tiny checkpoints of many families, layouts and formats, for a fuzzer to begin from.
#pragma once

#include <array>
#include <string>

#include "tests/fuzz/fuzzing.h"

namespace expertd {

// An input is the text of each of these files, or of its header, and then bytes that are repeated
// to make the data of both shards. A zero byte ends each text, and an empty one is no file.
inline constexpr std::array kCheckpointFiles = {"config.json", "model.safetensors.index.json",
                                                "model.safetensors", "shard.safetensors",
                                                "adapter_config.json"};
inline constexpr int kMostDataBytes = 1 << 20;

std::string ExampleCheckpoint(Dice& dice);

// Replaces, removes or adds one value of a JSON text. Other text is returned as it is.
std::string EditJson(const std::string& text, Dice& dice);

}  // namespace expertd
