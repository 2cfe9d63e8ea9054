// What the fuzzers share. Each has a mutator that makes valid inputs, and so needs no seed files.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <iostream>
#include <iterator>
#include <random>
#include <string>

// libFuzzer's own mutator.
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace expertd {

// Aborts, at which libFuzzer saves the input.
inline void Require(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "It is not so that " << claim << "\n";
  std::abort();
}

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int Below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  bool OneIn(int chances) { return Below(chances) == 0; }

  template <typename Range>
  auto Pick(const Range& choices) {
    return *std::next(std::begin(choices), Below(std::size(choices)));
  }
  template <typename Value>
  Value Pick(std::initializer_list<Value> choices) {
    return choices.begin()[Below(choices.size())];
  }

 private:
  std::mt19937 random_;
};

// Makes `input` a mutator's result.
inline std::size_t Emit(const std::string& input, std::uint8_t* data, std::size_t max_size) {
  return input.copy(reinterpret_cast<char*>(data), max_size);
}

}  // namespace expertd
