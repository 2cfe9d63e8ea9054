#include "client/expertctl/load_report.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace expertd {
namespace {

using Sample = LoadTally::Sample;

// By nearest rank. Empty if there is no sample.
std::string Quantile(const LoadTally& tally, double share, double unit,
                     const std::function<float(const Sample&)>& value_of) {
  if (tally.samples.empty()) return "";
  std::vector<float> values(tally.samples.size());
  std::ranges::transform(tally.samples, values.begin(), value_of);
  const auto rank =
      values.begin() + std::lround(std::ceil(share * static_cast<double>(values.size()))) - 1;
  std::ranges::nth_element(values, rank);
  return absl::StrFormat("%.0f", *rank / unit);
}

}  // namespace

void LoadTally::Add(const LoadTally& other) {
  ++callers;
  tokens += other.tokens;
  retries += other.retries;
  for (const auto& [code, more] : other.failures) {
    failures[code] = {failures[code].count + more.count, more.last};
  }
  samples.insert(samples.end(), other.samples.begin(), other.samples.end());
}

LoadTable Tabulate(const LoadResult& result) {
  constexpr double kMicro = 1e-6;
  LoadTable table = {{"tokens", "callers", "calls", "tokens_per_s", "p50_us", "p99_us",
                      "transport_us", "queue_us", "compute_us", "batch", "retries", "failed"}};
  for (const auto& [tokens, tally] : result.tallies) {
    std::int64_t failed = 0;
    for (const auto& [code, failures] : tally.failures) failed += failures.count;
    const auto transport = [](const Sample& s) { return s.latency - s.queue - s.compute; };
    table.push_back(
        {absl::StrCat(tokens), absl::StrCat(tally.callers), absl::StrCat(tally.samples.size()),
         absl::StrFormat("%.0f", static_cast<double>(tally.tokens) / std::abs(result.seconds)),
         Quantile(tally, 0.5, kMicro, &Sample::latency),
         Quantile(tally, 0.99, kMicro, &Sample::latency), Quantile(tally, 0.5, kMicro, transport),
         Quantile(tally, 0.5, kMicro, &Sample::queue),
         Quantile(tally, 0.5, kMicro, &Sample::compute),
         Quantile(tally, 0.5, 1, &Sample::batch_tokens), absl::StrCat(tally.retries),
         absl::StrCat(failed)});
  }
  return table;
}

void PrintAligned(const LoadTable& table, std::ostream& out) {
  for (const auto& row : table) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      const int width = std::max(static_cast<int>(table.front()[column].size()), 7);
      out << absl::StrFormat("%*s%c", width, row[column], column + 1 < row.size() ? ' ' : '\n');
    }
  }
}

void PrintCsv(const LoadTable& table, std::ostream& out) {
  for (const auto& row : table) out << absl::StrJoin(row, ",") << "\n";
}

}  // namespace expertd
