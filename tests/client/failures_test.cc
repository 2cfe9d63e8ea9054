// How calls fail, through the real client and server.
#include <future>
#include <random>

#include "kernels/cpu/cpu_backend.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

using Code = absl::StatusCode;
using std::chrono::milliseconds;

absl::Status Call(const Client& client, int tokens) {
  return Forward(client, 0, RandomTokens(kServedSpec, tokens, 1)).status();
}

struct Buffers {
  explicit Buffers(int tokens) : x(RandomTokens(kServedSpec, tokens, 1)) {}

  std::vector<float> x;
  std::vector<float> output = x;
  ForwardCall call = CallFor(0, x, output);
};

// A server with 640 KiB of queue, whose device is stuck on a call of 256 tokens, or 512 KiB.
class StuckServer : public testing::Test {
 protected:
  StuckServer() {
    Server::Options options = LocalOptions();
    options.queue_bytes = 640 << 10;
    server_ = ServeLocally(std::unique_ptr<Backend>(backend_), options);
    backend_->Stall();
    stuck_ = std::async(std::launch::async, [&] { return Call(ClientOf(*server_), 256); });
    backend_->AwaitBatches(2);  // The first was the warm-up.
  }

  void TearDown() override {
    if (server_) backend_->Resume();
  }

  FakeBackend* backend_ = new FakeBackend();
  std::unique_ptr<Server> server_;
  std::future<absl::Status> stuck_;
};

TEST_F(StuckServer, AFullQueueRefusesAtOnceAndRecovers) {
  const Client client = ClientOf(*server_, {.retry = false});
  EXPECT_THAT(Call(client, 200), FailsWith(Code::kUnavailable, "the queue is full"));
  EXPECT_EQ(MetricOf(*server_, R"(expertd_rejections_total{reason="queue_full"})"), 1);
  backend_->Resume();
  EXPECT_THAT(stuck_.get(), IsOk());
  EXPECT_THAT(Call(client, 50), IsOk());
}

TEST_F(StuckServer, ACallThatMeetsAFullQueueIsRetriedWithinItsDeadline) {
  EXPECT_THAT(Call(ClientOf(*server_, {.timeout = milliseconds(1500)}), 200),
              FailsWith(Code::kDeadlineExceeded, "the queue is full"));
  const std::string refused = R"(expertd_requests_total{status="UNAVAILABLE"})";
  const double before = MetricOf(*server_, refused);
  const Buffers buffers(200);
  const PendingCall call = ClientOf(*server_).Submit(buffers.call);
  ASSERT_TRUE(Eventually([&] { return MetricOf(*server_, refused) > before + 2; }));
  backend_->Resume();
  ForwardStats stats;
  EXPECT_THAT(ToAbsl(call.Wait(&stats)), IsOk());
  EXPECT_GE(stats.retries, 2);
}

// Expired and cancelled, over streams and over single calls.
TEST_F(StuckServer, AbandonedCallsNeverRun) {
  const Buffers buffers(1);
  std::vector<PendingCall> calls;
  std::vector<Client> clients;
  for (const bool streams : {true, false}) {
    clients.push_back(ClientOf(*server_, {.streams = streams}));
    for (int i = 0; i < 10; ++i) calls.push_back(clients.back().Submit(buffers.call));
  }
  ASSERT_TRUE(Reaches(*server_, "expertd_queue_requests", 20));
  for (const PendingCall& call : calls) {
    EXPECT_FALSE(call.Done());
    call.Cancel();
    EXPECT_TRUE(absl::IsCancelled(ToAbsl(call.Wait())));
  }
  calls.clear();
  const Client hasty = ClientOf(*server_, {.timeout = milliseconds(10)});
  ASSERT_TRUE(Eventually([&] {
    ModelInfo info;
    return hasty.Describe(info).ok();
  }));
  for (int i = 0; i < 100; ++i) calls.push_back(hasty.Submit(buffers.call));
  for (const PendingCall& call : calls) EXPECT_TRUE(absl::IsDeadlineExceeded(ToAbsl(call.Wait())));
  std::this_thread::sleep_for(milliseconds(1000));  // The server hears of all this later.
  backend_->Resume();
  EXPECT_THAT(Call(ClientOf(*server_), 7), IsOk());
  EXPECT_THAT(backend_->AwaitBatches(3), testing::ElementsAre(1, 256, 7));
  EXPECT_TRUE(Reaches(*server_, "expertd_queue_bytes", 0));
}

TEST_F(StuckServer, DrainingRefusesNewCallsAndAnswersTheOld) {
  auto drained = std::async(std::launch::async, [&] { return server_->Drain(); });
  const Client client = ClientOf(*server_, {.connect_timeout = milliseconds(1500)});
  for (ModelInfo info; client.Describe(info).ok();) std::this_thread::yield();
  EXPECT_THAT(Call(client, 1), FailsWith(Code::kUnavailable, "draining"));
  backend_->Resume();
  EXPECT_THAT(drained.get(), IsOk());
  server_.reset();
  EXPECT_THAT(stuck_.get(), IsOk());
}

TEST_F(StuckServer, ALostDeviceFailsTheCallAndTheServer) {
  backend_->Resume(absl::InternalError("an ECC error"));
  EXPECT_THAT(stuck_.get(), FailsWith(Code::kInternal, "ECC"));
  ModelInfo info;
  EXPECT_THAT(ToAbsl(ClientOf(*server_).Describe(info)), FailsWith(Code::kInternal, "ECC"));
  EXPECT_THAT(server_->Drain(), FailsWith(Code::kInternal, "ECC"));
}

TEST(Failures, ALoadingServerSaysSo) {
  const auto server = ListenLocally(std::make_unique<FakeBackend>(), LocalOptions());
  EXPECT_THAT(Call(ClientOf(*server, {.connect_timeout = milliseconds(1500)}), 1),
              FailsWith(Code::kUnavailable, "loading"));
  const Buffers buffers(1);
  const PendingCall patient =
      ClientOf(*server, {.connect_timeout = std::chrono::minutes(1)}).Submit(buffers.call);
  EXPECT_THAT(server->Load(nullptr), IsOk());
  EXPECT_THAT(ToAbsl(patient.Wait()), IsOk());
}

TEST(Failures, ACallThatTheQueueCouldNeverHoldIsNotRetried) {
  Server::Options options = LocalOptions();
  options.queue_bytes = 256 << 10;
  const auto server = ServeLocally(std::make_unique<FakeBackend>(), options);
  EXPECT_THAT(Call(ClientOf(*server), 200),
              FailsWith(Code::kResourceExhausted, "the whole queue holds"));
  EXPECT_EQ(MetricOf(*server, R"(expertd_rejections_total{reason="too_large"})"), 1);
}

// The buffers are freed as soon as a call is done, which is what a sanitizer checks here.
TEST(Failures, CallsCancelledNearTheirEndEachEndOnce) {
  const auto server = ServeLocally(cpu::CreateCpuBackend(1));
  const Client streaming = ClientOf(*server);
  const Client unary = ClientOf(*server, {.streams = false});
  const Client hasty = ClientOf(*server, {.timeout = milliseconds(1)});
  const std::vector<float> x = RandomTokens(kServedSpec, 600, 1);
  const std::vector<float> expected = Forward(streaming, 0, x).value();
  std::atomic<int> succeeded = 0;
  const auto run_caller = [&](const Client& client, unsigned seed) {
    std::minstd_rand random(seed);
    for (int i = 0; i < 2500; ++i) {
      const int tokens = i % 250 == 0 ? 600 : 1;
      const auto rows = RowsOf(x, kServedSpec.hidden_size, 0, tokens);
      const std::vector<float> input(rows.begin(), rows.end());
      std::vector<float> output(input.size());
      const PendingCall call = client.Submit(CallFor(0, input, output));
      if (&client != &hasty) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
        call.Cancel();
      }
      const absl::Status status = ToAbsl(call.Wait());
      if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) continue;
      ASSERT_THAT(status, IsOk());
      ASSERT_TRUE(SameBits(output, std::span(expected).first(output.size())));
      ++succeeded;
    }
  };
  std::vector<std::jthread> callers;
  for (const Client* client : {&streaming, &streaming, &unary, &hasty}) {
    callers.emplace_back(run_caller, std::cref(*client), callers.size() + 1);
  }
  callers.clear();
  EXPECT_GT(succeeded, 0);
  EXPECT_LT(succeeded, 10'000);
  EXPECT_TRUE(Reaches(*server, "expertd_queue_bytes", 0));
  EXPECT_EQ(MetricOf(*server, "expertd_queue_requests"), 0);
}

TEST(Failures, AWrongLayerBehindANameIsNoTimeout) {
  const auto server = ServeLocally(std::make_unique<FakeBackend>());
  const Client client({.target = absl::StrCat("localhost:", server->options().listen.port),
                       .timeout = std::chrono::seconds(2),
                       .connect_timeout = std::chrono::minutes(1)});
  EXPECT_THAT(Forward(client, 9, RandomTokens(kServedSpec, 1, 1)),
              FailsWith(Code::kNotFound, "layer 9"));
}

TEST(Failures, BadOptionsFailTheCall) {
  EXPECT_THAT(Call(Client({.target = "127.0.0.1:1,"}), 1), IsInvalid("expected an address"));
  EXPECT_THAT(Call(Client({.tls = {.certificate = "only"}}), 1), IsInvalid("needs all of"));
}

TEST(Failures, AnotherCheckpointAfterAReconnectIsNeverAnswered) {
  auto server = ServeLocally(cpu::CreateCpuBackend(1));
  const Client client = ClientOf(*server);
  EXPECT_THAT(Call(client, 1), IsOk());
  const Server::Options same_ports = server->options();
  server.reset();
  server = ServeLocally(cpu::CreateCpuBackend(1), same_ports, /*model_layers=*/3);
  EXPECT_THAT(Call(client, 1), FailsWith(Code::kFailedPrecondition, "fingerprint"));
}

TEST(Failures, TheClientChecksItsBuffers) {
  const auto server = ServeLocally(std::make_unique<FakeBackend>());
  const std::vector<float> x = RandomTokens(kServedSpec, 2, 1);
  std::vector<float> output(x.size());
  const auto with_output = [&](const Shape& shape, std::size_t floats) {
    ForwardCall call = CallFor(0, x, std::span(output).first(floats));
    call.output.shape = shape;
    return ToAbsl(ClientOf(*server).Forward(call));
  };
  EXPECT_THAT(with_output({2, 256}, 511), IsInvalid("output: expected 2048 bytes"));
  EXPECT_THAT(with_output({1, 256}, 256), IsInvalid("output: expected the leading dimensions [2]"));
  EXPECT_THAT(with_output({}, 1), IsInvalid("output: expected a last dimension"));
  EXPECT_THAT(with_output({2, 128}, 256), IsInvalid("output: the buffer is for F32 [2, 128]"));
}

}  // namespace
}  // namespace expertd
