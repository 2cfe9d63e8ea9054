// Seeded choices, which are the same with any standard library.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <random>

namespace expertd {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int Below(std::size_t limit) { return static_cast<int>(random_() % limit); }
  int From(int least, int most) { return least + Below(most - least + 1); }
  bool OneIn(int chances) { return Below(chances) == 0; }
  float Fraction() { return static_cast<float>(From(1, 100)) / 100; }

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

}  // namespace expertd
