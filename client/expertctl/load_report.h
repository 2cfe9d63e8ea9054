// What the load generator measured, as a table.
#pragma once

#include <cstdint>
#include <map>
#include <ostream>
#include <string>
#include <vector>

#include "expertd/client.h"

namespace expertd {

struct LoadTally {
  // One call that succeeded. Times are in seconds.
  struct Sample {
    float latency = 0;  // From when it was due to be sent.
    float queue = 0;
    float compute = 0;
    float batch_tokens = 0;
  };

  struct Failures {
    std::int64_t count = 0;
    Status last;
  };

  // Adds one caller's.
  void Add(const LoadTally& other);

  int callers = 0;
  std::int64_t tokens = 0;  // Of the calls that ended within the measured time.
  std::int64_t retries = 0;
  std::map<StatusCode, Failures> failures;
  std::vector<Sample> samples;
};

struct LoadResult {
  std::map<int, LoadTally> tallies;  // By the tokens in a call.
  double seconds = 0;  // The time measured. Negative if it was cut short in the warm-up.
};

// A header, and a row for each size.
using LoadTable = std::vector<std::vector<std::string>>;

LoadTable Tabulate(const LoadResult& result);

void PrintAligned(const LoadTable& table, std::ostream& out);
void PrintCsv(const LoadTable& table, std::ostream& out);

}  // namespace expertd
