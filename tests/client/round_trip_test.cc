// Results through the real client and server.
#include <atomic>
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

// The client cuts 5,000 of these tokens in two, and the server cuts them further.
TEST_P(RoundTrip, ATokenHasTheSameBitsInAnyRequest) {
  const auto server = ServeLocally(NewBackend());
  const Client client = ClientOf(*server);
  const std::vector<float> x = RandomTokens(kServedSpec, 5000, 2);
  const std::vector<float> all = Forward(client, 0, x).value();
  for (const int tokens : {0, 1, 2, 9, 100}) {
    for (const int first : {0, 1020, 4090, 5000 - tokens}) {
      EXPECT_TRUE(SameBits(Forward(client, 0, RowsOf(x, kHidden, first, tokens)).value(),
                           RowsOf(all, kHidden, first, tokens)));
    }
  }
}

TEST_P(RoundTrip, SixteenCallersShareBatchesAndKeepTheirBits) {
  const auto server = ServeLocally(NewBackend());
  const Client shared = ClientOf(*server);
  const std::vector<float> x = RandomTokens(kServedSpec, 128, 3);
  std::array<std::vector<float>, 2> alone;
  for (int i = 0; i < 2 * 128; ++i) {
    const std::vector<float> row = Forward(shared, i / 128, RowsOf(x, kHidden, i % 128, 1)).value();
    alone[i / 128].insert(alone[i / 128].end(), row.begin(), row.end());
  }

  std::atomic<int> merged = 0;
  const auto run_caller = [&](int caller) {
    const Client own = ClientOf(*server);
    for (int i = 0; i < 100; ++i) {
      const int layer = (caller + i) % 2;
      const int tokens = 1 + (caller * 7 + i) % 28;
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

}  // namespace
}  // namespace expertd
