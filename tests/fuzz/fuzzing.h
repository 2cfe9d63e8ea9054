// What the fuzzers share. Each has a mutator that makes valid inputs, and so needs no seed files.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>

#include "tests/support/dice.h"

// libFuzzer's own mutator.
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace expertd {

// Aborts, at which libFuzzer saves the input.
inline void Require(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "It is not so that " << claim << "\n";
  std::abort();
}

// Makes `input` a mutator's result.
inline std::size_t Emit(const std::string& input, std::uint8_t* data, std::size_t max_size) {
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace expertd
