// A seeded discrete-event simulation of callers and H100s serving Qwen3-30B-A3B. It drives the real
// Batcher as the engine does.
#pragma once

#include <cstdint>
#include <vector>

#include "server/engine/policy.h"

namespace expertd::simulation {

inline constexpr int kLayers = 48;

// The device's time for one batch.
double BatchMicros(int tokens);

enum class Habit : std::uint8_t {
  // Closed loops: the next call follows the reply, after the pause.
  kWalk,  // Through the layers, from a random start.
  kStay,  // On one layer.
  // Open loops: Poisson arrivals.
  kRandomCalls,  // Single calls at random layers.
  kOneLayer,     // Single calls at one layer.
  kWholeWalks,   // Each arrival walks once from the first layer to the last.
  kStep,         // Through the layers, without waiting for replies.
};

// A group of like callers.
struct Callers {
  Habit habit = Habit::kWalk;
  int count = 1;
  int tokens = 8;
  double pause_us = 200;  // Each pause is within 10% of it.
  // For open loops: the share of a device that the group would need if no calls were merged.
  double load = 0;
  std::vector<int> layers = {0};  // For kStay and kOneLayer, dealt out in turn.
  bool cut = true;                // Whether large calls come in pieces, as from our client.
};

struct Scenario {
  std::vector<Callers> groups;
  int devices = 1;  // Each holds an even run of the layers.
  double seconds = 2;
  std::uint32_t seed = 1;
};

// Of the calls answered after the first fifth of the run, from sending to the reply.
struct Figures {
  double tokens_per_second = 0;
  double p99_us = 0;
  double max_us = 0;
  double walk_p99_us = 0;  // For kWholeWalks.
};

struct Result {
  Figures all;
  std::vector<Figures> groups;
};

Result Simulate(const Scenario& scenario, Policy policy);

}  // namespace expertd::simulation
