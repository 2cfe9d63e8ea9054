// Requests of every kind, to a few tiny models, for a fuzzer to begin from.
#pragma once

#include <cstdint>
#include <string>

#include "server/call/served_model.h"
#include "tests/fuzz/fuzzing.h"

namespace expertd {

// An input is a byte of options, a byte that sizes the slices, and the message.
inline constexpr int kPrefixBytes = 2;

ServedModel ModelOf(std::uint8_t bits);

// Whether the message is a ModelInferRequest, and not a ForwardRequest.
constexpr bool IsInfer(std::uint8_t bits) { return (bits & 16) != 0; }

// Unless `valid`, a tensor may have a wrong size.
std::string ExampleRequest(Dice& dice, bool valid);

}  // namespace expertd
