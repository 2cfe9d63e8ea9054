// What a checkpoint's quantization_config says. It may be stale, as after a merge into BF16, so
// each tensor's own dtype and scales decide its format, and this only fills in what they leave
// open.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/families.h"
#include "model/layer_tensors.h"

namespace expertd {

// How tensors named qweight and qzeros are packed. GPTQ's version 1 stores each zero point less 1.
enum class QweightLayout : std::uint8_t { kGptqV1, kGptqV2, kAwq };

struct Quantization {
  bool declared = false;            // Whether the checkpoint says anywhere that it is quantised.
  std::string method;               // The quant_method, or empty.
  std::vector<MatrixShape> blocks;  // What one scale may cover, as [rows, columns] of a tensor.
  // compressed-tensors' state in which weights have been multiplied by the scales beside them.
  bool decompressed = false;
  bool fp8_activations = false;  // Whether FP8 weights are meant to be multiplied with them.
  bool asymmetric = false;       // Whether all integer weights must have zero points.
  absl::StatusOr<QweightLayout> qweight_layout;  // Or why such tensors cannot be read.
};

// Refuses a method that changes what a layer computes even from plain tensors.
absl::StatusOr<Quantization> ReadQuantization(Config config);

// When llm-compressor prunes experts, it leaves the model's own count as it was, and records the
// number that each layer keeps here. This puts that number in the architecture's spec.
absl::Status ReadExpertPruning(Config config, Architecture& architecture);

}  // namespace expertd
