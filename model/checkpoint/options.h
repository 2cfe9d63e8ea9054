// A name for every field of a LayerSpec: the keys of a config.json whose model_type is "expertd".
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/layer_overrides.h"

namespace expertd {

// By the names that transformers gives them, and ours for those that clamp.
const std::map<std::string, Function>& ActivationFunctions();

// Sets the fields that `config` names, and refuses a key that means nothing here.
void ReadOptions(Config& config, LayerSpec& spec);

// Differs between any two specs that compute different things.
std::string OptionsText(const LayerSpec& spec);

// All that config.json decides about the MoE layers, as "key=value", for people and programs to
// compare. A layer's own options are "layers.<L>.key=value".
std::vector<std::string> OptionList(const LayerSpec& spec, std::span<const int> layers,
                                    const LayerOverrides& overrides);

}  // namespace expertd
