// Replicas, and models split by layer and by expert.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "kernels/reference/compare.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

using Code = absl::StatusCode;
using std::chrono::milliseconds;

class SeveralServers : public DeviceTest {
 protected:
  Server& Add(std::vector<int> layers, ExpertRange experts = {0, 16}, int model_layers = 2,
              std::unique_ptr<Backend> backend = NewBackend()) {
    Server::Options options = LocalOptions();
    options.layers = std::move(layers);
    options.experts = experts;
    servers_.push_back(ServeLocally(std::move(backend), options, model_layers));
    targets_.push_back(servers_.back()->options().listen.Text());
    return *servers_.back();
  }

  Client ClientOfAll(ClientOptions options = {}) const {
    options.target = absl::StrJoin(targets_, ",");
    return Client(options);
  }

  std::vector<float> FromOneServer(int layer) const {
    return Forward(ClientOf(*ServeLocally(NewBackend())), layer, x_).value();
  }

  const std::vector<float> x_ = RandomTokens(kServedSpec, 700, 1);  // Three pieces.
  std::vector<std::unique_ptr<Server>> servers_;
  std::vector<std::string> targets_;
};

EXPERTD_ON_EVERY_DEVICE(SeveralServers);

TEST_P(SeveralServers, SplitByLayerTheyGiveTheBitsOfOne) {
  Add({0});
  Add({1});
  const Client client = ClientOfAll();
  for (const int layer : {0, 1}) {
    EXPECT_TRUE(SameBits(Forward(client, layer, x_).value(), FromOneServer(layer)));
  }
  ModelInfo info;
  ASSERT_THAT(ToAbsl(client.Describe(info)), IsOk());
  EXPECT_THAT(info.layers, testing::ElementsAre(0, 1));
  EXPECT_EQ(info.servers.size(), 2);
  ModelInfo first;
  ASSERT_THAT(ToAbsl(Client({.target = info.servers[0].address}).Describe(first)), IsOk());
  EXPECT_NEAR(static_cast<double>(info.weight_bytes) / static_cast<double>(first.weight_bytes), 2,
              0.02);
}

TEST_P(SeveralServers, SplitBothWaysTheyAgreeWithOneAndKeepTheirOwnBits) {
  Add({0}, {9, 7});
  Add({0}, {0, 5});
  Add({0}, {5, 4});
  Add({0}, {5, 4});
  Add({1}, {0, 8});
  Add({1}, {8, 8});
  const Client client = ClientOfAll();
  for (const int layer : {0, 1}) {
    const std::vector<float> sum = Forward(client, layer, x_).value();
    const std::vector<float> whole = FromOneServer(layer);
    EXPECT_THAT(sum, testing::Pointwise(testing::FloatNear(1e-5F), whole));
    EXPECT_TRUE(SameBits(Forward(client, layer, RowsOf(x_, 256, 300, 2)).value(),
                         RowsOf(sum, 256, 300, 2)));
  }
}

TEST_P(SeveralServers, AMissingOrOverlappingShardIsNamed) {
  Add({0}, {0, 4});
  Add({0}, {8, 8});
  EXPECT_THAT(Forward(ClientOfAll(), 1, x_), FailsWith(Code::kNotFound, "the layers held are 0"));
  EXPECT_THAT(Forward(ClientOfAll(), 0, x_),
              FailsWith(Code::kFailedPrecondition, "only experts 0-3, 8-15 of layer 0"));
  Add({0}, {4, 5});
  EXPECT_THAT(Forward(ClientOfAll(), 0, x_),
              FailsWith(Code::kFailedPrecondition, "experts 0-3, 4-8, 8-15, which overlap"));
  Add({0}, {9, 7});
  EXPECT_THAT(Forward(ClientOfAll(), 0, x_).value(),
              testing::Pointwise(testing::FloatNear(1e-5F), FromOneServer(0)));
}

TEST_P(SeveralServers, AShardThatIsDownNeverLeavesAPartialSum) {
  Add({0}, {0, 8});
  Add({0}, {8, 8});
  const Client client = ClientOfAll({.connect_timeout = milliseconds(1500)});
  std::vector<float> output(x_.size());
  ForwardCall call = CallFor(0, x_, output);
  call.allow_partial = true;
  EXPECT_THAT(ToAbsl(client.Forward(call)), IsOk());
  servers_.pop_back();
  EXPECT_THAT(ToAbsl(client.Forward(call)), FailsWith(Code::kUnavailable, targets_.back()));

  Server::Options in_its_place = LocalOptions();
  in_its_place.listen = Address::Parse(targets_.back()).value();
  const auto other_checkpoint = ServeLocally(NewBackend(), in_its_place, /*model_layers=*/3);
  EXPECT_TRUE(Eventually([&] {
    const absl::Status status = ToAbsl(client.Forward(call));
    EXPECT_FALSE(status.ok());
    return status.ok() || absl::StrContains(status.message(), "only 8 of the 16 experts");
  }));
}

TEST_P(SeveralServers, ACallsPiecesKeepToOneReplica) {
  Server& first = Add({0});
  Add({0});
  const Client client = ClientOfAll();
  for (int call = 0; call < 5; ++call) {
    const double before = MetricOf(first, "expertd_tokens_total");
    ASSERT_THAT(Forward(client, 0, x_), IsOk());
    EXPECT_THAT(MetricOf(first, "expertd_tokens_total") - before, testing::AnyOf(0, 700));
  }
}

TEST_P(SeveralServers, TwoCheckpointsNeedAFingerprint) {
  const Server& wanted = Add({0, 1});
  Server& other = Add({0, 1}, {0, 16}, /*model_layers=*/3);
  EXPECT_THAT(Forward(ClientOfAll(), 0, x_),
              FailsWith(Code::kFailedPrecondition, "give the fingerprint"));
  ModelInfo info;
  ASSERT_THAT(ToAbsl(ClientOf(wanted).Describe(info)), IsOk());
  EXPECT_TRUE(SameBits(Forward(ClientOfAll({.fingerprint = info.fingerprint}), 0, x_).value(),
                       FromOneServer(0)));
  EXPECT_EQ(MetricOf(other, "expertd_tokens_total"), 0);
  EXPECT_THAT(Forward(ClientOfAll({.fingerprint = "third"}), 0, x_),
              FailsWith(Code::kFailedPrecondition, "this client uses third"));
}

TEST_P(SeveralServers, UnlikeReplicasAreNeverAlternated) {
  const auto add = [&](const char* numerics) -> Server& {
    return Add({0}, {0, 16}, 2, std::make_unique<FakeBackend>(false, numerics));
  };
  Server& cpu = add("cpu");
  add("cpu");
  Server& gpu = add("cuda");
  const Client client = ClientOfAll();
  // Calls that overlap would go to whichever replica is least busy.
  const auto call_at_once = [&] {
    std::vector<std::vector<float>> outputs(8, std::vector<float>(x_.size()));
    std::vector<PendingCall> calls;
    calls.reserve(outputs.size());
    for (auto& output : outputs) calls.push_back(client.Submit(CallFor(0, x_, output)));
    for (const PendingCall& call : calls) EXPECT_THAT(ToAbsl(call.Wait()), IsOk());
  };
  const auto tokens_of = [](Server& server) { return MetricOf(server, "expertd_tokens_total"); };
  call_at_once();
  EXPECT_EQ(tokens_of(gpu), 8 * 700);

  servers_.pop_back();
  call_at_once();
  EXPECT_EQ(tokens_of(cpu) + tokens_of(*servers_[1]), 8 * 700);

  Server::Options in_its_place = LocalOptions();
  in_its_place.listen = Address::Parse(targets_.back()).value();
  const auto back = ServeLocally(std::make_unique<FakeBackend>(false, "cuda"), in_its_place);
  ASSERT_TRUE(Eventually([&] {
    ModelInfo info;
    return client.Describe(info).ok() &&
           std::ranges::all_of(info.servers, &Status::ok, &ServerInfo::status);
  }));
  call_at_once();
  EXPECT_EQ(tokens_of(*back), 0);
}

TEST_P(SeveralServers, AnUnlikeShardIsGivenTheRoutesOfTheFirst) {
  Add({0}, {0, 8});
  auto backend = std::make_unique<FakeBackend>();
  FakeBackend& unlike = *backend;
  Add({0}, {8, 8}, 2, std::move(backend));
  constexpr int kTokens = 5;
  const Shape shape = {kTokens, kServedSpec.top_k};
  std::vector<std::int32_t> ids(shape[0] * shape[1]);
  std::vector<float> weights(ids.size());
  const auto x = RowsOf(x_, kServedSpec.hidden_size, 0, kTokens);
  std::vector<float> output(x.size());
  ForwardCall call = CallFor(0, x, output);
  call.routes_used = {{DType::kI32, shape, std::as_writable_bytes(std::span(ids))},
                      {DType::kF32, shape, std::as_writable_bytes(std::span(weights))}};
  ASSERT_THAT(ToAbsl(ClientOfAll().Forward(call)), IsOk());
  EXPECT_EQ(unlike.ids_given(), ids);
}

TEST_P(SeveralServers, ShardsOnThisDeviceAndTheCpuAgreeWithOneServer) {
  Add({0}, {0, 8});
  Add({0}, {8, 8}, 2, OpenDevice("cpu").value().backend);
  const std::vector<float> sum = Forward(ClientOfAll(), 0, x_).value();
  const std::vector<float> whole = FromOneServer(0);
  EXPECT_THAT(reference::CompareRows(sum, std::vector<double>(whole.begin(), whole.end()),
                                     kServedSpec.hidden_size),
              IsOk());
}

TEST_P(SeveralServers, ADeviceErrorIsRetriedOnceAtMost) {
  int lost = 0;
  for (int i = 0; i < 3; ++i) {
    auto backend = std::make_unique<FakeBackend>();
    FakeBackend& device = *backend;
    Add({0}, {0, 16}, 2, std::move(backend));
    device.Resume(absl::InternalError("an ECC error"));
  }
  ForwardStats stats;
  EXPECT_THAT(Forward(ClientOfAll(), 0, RowsOf(x_, 256, 0, 1), &stats),
              FailsWith(Code::kInternal, "ECC"));
  EXPECT_EQ(stats.retries, 1);
  for (const auto& server : servers_) lost += MetricOf(*server, "expertd_ready") == 0 ? 1 : 0;
  EXPECT_EQ(lost, 2);
}

}  // namespace
}  // namespace expertd
