// Results through the real client and server.
#include <atomic>
#include <set>
#include <thread>

#include "kernels/reference/compare.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"

namespace expertd {
namespace {

using RoundTrip = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(RoundTrip);

constexpr int kHidden = kServedSpec.hidden_size;

TEST_P(RoundTrip, MatchesTheReference) {
  const auto server = ServeLocally(NewBackend());
  const std::vector<float> x = RandomTokens(kServedSpec, 6, 1);
  std::vector<float> output(x.size());
  std::vector<std::int32_t> ids(24);
  std::vector<float> weights(24);
  ForwardCall call = CallFor(1, x, output);
  call.hidden_states.shape = call.output.shape = {2, 3, kHidden};
  call.routes_used = {{DType::kI32, {2, 3, 4}, std::as_writable_bytes(std::span(ids))},
                      {DType::kF32, {2, 3, 4}, std::as_writable_bytes(std::span(weights))}};
  ForwardStats stats;
  ASSERT_THAT(ToAbsl(ClientOf(*server).Forward(call, &stats)), IsOk());
  EXPECT_THAT(reference::CompareLayer({*CreateDemoWeights(kServedSpec, 2), 1}, x, ids, output),
              IsOk());
  EXPECT_EQ(stats.batch_tokens, 6);
  EXPECT_GT(stats.compute_seconds, 0);
}

// The client cuts 5,000 of these tokens in eight.
TEST_P(RoundTrip, ATokenHasTheSameBitsInAnyRequest) {
  const auto server = ServeLocally(NewBackend());
  const Client client = ClientOf(*server);
  const std::vector<float> x = RandomTokens(kServedSpec, 5000, 2);
  const std::vector<float> all = Forward(client, 0, x).value();
  for (const int tokens : {0, 1, 2, 9, 100}) {
    for (const int first : {0, 620, 4090, 5000 - tokens}) {
      EXPECT_TRUE(SameBits(Forward(client, 0, RowsOf(x, kHidden, first, tokens)).value(),
                           RowsOf(all, kHidden, first, tokens)));
    }
  }
}

// Over shared streams, their own streams and single calls, whole and in pieces.
TEST_P(RoundTrip, SixteenCallersShareBatchesAndKeepTheirBits) {
  constexpr int kRows = 1000;
  const auto server = ServeLocally(NewBackend());
  const Client shared = ClientOf(*server);
  const std::vector<float> x = RandomTokens(kServedSpec, kRows, 3);
  std::array<std::vector<float>, 2> alone;
  for (int i = 0; i < 2 * kRows; ++i) {
    const std::vector<float> row =
        Forward(shared, i / kRows, RowsOf(x, kHidden, i % kRows, 1)).value();
    alone[i / kRows].insert(alone[i / kRows].end(), row.begin(), row.end());
  }

  std::atomic<int> merged = 0;
  const auto run_caller = [&](int caller) {
    const Client own = ClientOf(*server, {.streams = caller % 4 == 0, .stripes = caller < 8});
    for (int i = 0; i < 100; ++i) {
      const int layer = (caller + i) % 2;
      const bool striped = (caller + i) % 50 == 0;
      const int tokens = striped ? 900 : 1 + (caller * 7 + i) % 28;
      ForwardStats stats;
      const auto output =
          Forward(caller % 2 == 0 ? own : shared, layer, RowsOf(x, kHidden, i, tokens), &stats);
      ASSERT_THAT(output, IsOk());
      ASSERT_TRUE(SameBits(*output, RowsOf(alone[layer], kHidden, i, tokens)));
      if (stats.batch_tokens > tokens) ++merged;
    }
  };
  std::array<std::thread, 16> callers;
  for (int caller = 0; caller < 16; ++caller) callers[caller] = std::thread(run_caller, caller);
  for (std::thread& caller : callers) caller.join();
  EXPECT_GT(merged, 0);
}

// More pieces than the window holds. On a GPU the large ones are staged, and batches overlap.
TEST_P(RoundTrip, SubmittedCallsRunSideBySideAndOutliveTheirClient) {
  const auto server = ServeLocally(NewBackend());
  const std::vector<float> some = RandomTokens(kServedSpec, 100, 4);
  const std::vector<float> expected = Forward(ClientOf(*server), 1, some).value();
  std::vector<float> x;
  for (int i = 0; i < 700; ++i) x.insert(x.end(), some.begin(), some.end());
  std::vector<std::vector<float>> outputs;
  std::vector<PendingCall> calls;
  {
    const Client client = ClientOf(*server);
    for (const int tokens : {70'000, 100, 3000, 200}) {
      const std::span input = RowsOf(x, kHidden, 0, tokens);
      calls.push_back(client.Submit(CallFor(1, input, outputs.emplace_back(input.size()))));
    }
  }
  for (std::size_t i = 0; i < calls.size(); ++i) {
    ForwardStats stats;
    ASSERT_THAT(ToAbsl(calls[i].Wait(&stats)), IsOk());
    EXPECT_TRUE(calls[i].Done());
    EXPECT_GT(stats.round_trip_seconds, stats.queue_seconds + stats.compute_seconds);
    for (int first = 0; first < std::ssize(outputs[i]) / kHidden; first += 100) {
      ASSERT_TRUE(SameBits(RowsOf(outputs[i], kHidden, first, 100), expected));
    }
  }
}

TEST_P(RoundTrip, MetricsCountTheRoutesThatWereUsed) {
  Server::Options options = LocalOptions();
  options.metrics.per_expert = true;
  const auto server = ServeLocally(NewBackend(), options);
  std::vector<double> routes(kServedSpec.num_experts);
  double touched = 0;
  for (const int tokens : {1, 3, 200}) {
    const std::vector<float> x = RandomTokens(kServedSpec, tokens, tokens);
    std::vector<float> output(x.size());
    std::vector<std::int32_t> ids(std::size_t{4} * tokens);
    std::vector<float> weights(ids.size());
    ForwardCall call = CallFor(1, x, output);
    call.routes_used = {{DType::kI32, {tokens, 4}, std::as_writable_bytes(std::span(ids))},
                        {DType::kF32, {tokens, 4}, std::as_writable_bytes(std::span(weights))}};
    ASSERT_THAT(ToAbsl(ClientOf(*server).Forward(call)), IsOk());
    for (const int id : ids) ++routes[id];
    touched += static_cast<double>(std::set(ids.begin(), ids.end()).size());
  }
  for (int expert = 0; expert < kServedSpec.num_experts; ++expert) {
    EXPECT_EQ(MetricOf(*server, absl::StrCat("expertd_expert_tokens_total{expert=\"", expert,
                                             R"(",layer="1"})")),
              routes[expert]);
  }
  EXPECT_EQ(MetricOf(*server, "expertd_batch_experts_touched_sum"), touched);
  EXPECT_DOUBLE_EQ(MetricOf(*server, R"(expertd_expert_imbalance_ratio{layer="1"})"),
                   std::ranges::max(routes) / (204.0 * 4 / 16));
  EXPECT_EQ(MetricOf(*server, R"(expertd_expert_imbalance_ratio{layer="0"})"), 1);
}

}  // namespace
}  // namespace expertd
