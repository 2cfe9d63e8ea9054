// How calls fail, through the real client and server.
#include <future>

#include "kernels/cpu/cpu_backend.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

using Code = absl::StatusCode;

absl::Status Call(const Client& client, int tokens) {
  return Forward(client, 0, RandomTokens(kServedSpec, tokens, 1)).status();
}

// A server with 1 MiB of queue, whose device is stuck on a call of 400 tokens, or 800 KiB.
class StuckServer : public testing::Test {
 protected:
  StuckServer() {
    Server::Options options = LocalOptions();
    options.queue_bytes = 1 << 20;
    server_ = ServeLocally(std::unique_ptr<Backend>(backend_), options);
    backend_->Stall();
    stuck_ = std::async(std::launch::async, [&] { return Call(ClientOf(*server_), 400); });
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
  const Client client = ClientOf(*server_);
  EXPECT_THAT(Call(client, 200), FailsWith(Code::kUnavailable, "the queue is full"));
  EXPECT_THAT(Call(client, 600), FailsWith(Code::kResourceExhausted, "the whole queue holds"));
  backend_->Resume();
  EXPECT_THAT(stuck_.get(), IsOk());
  EXPECT_THAT(Call(client, 100), IsOk());
}

TEST_F(StuckServer, AbandonedCallsNeverRun) {
  const Client hasty(
      {.target = server_->options().listen.Text(), .timeout = std::chrono::milliseconds(20)});
  for (int i = 0; i < 10; ++i) EXPECT_TRUE(absl::IsDeadlineExceeded(Call(hasty, 1)));
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // The server's deadlines end later.
  backend_->Resume();
  EXPECT_THAT(Call(ClientOf(*server_), 7), IsOk());
  EXPECT_THAT(backend_->AwaitBatches(3), testing::ElementsAre(1, 400, 7));
}

TEST_F(StuckServer, DrainingRefusesNewCallsAndAnswersTheOld) {
  auto drained = std::async(std::launch::async, [&] { return server_->Drain(); });
  const Client client = ClientOf(*server_);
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
  EXPECT_THAT(Call(ClientOf(*server), 1), FailsWith(Code::kUnavailable, "loading"));
}

TEST(Failures, AnotherCheckpointAfterAReconnectIsNeverAnswered) {
  auto server = ServeLocally(cpu::CreateCpuBackend(1));
  const Client client = ClientOf(*server);
  EXPECT_THAT(Call(client, 1), IsOk());
  const Server::Options same_ports = server->options();
  server.reset();
  server = ServeLocally(cpu::CreateCpuBackend(1), same_ports, /*model_layers=*/3);
  absl::Status status = Call(client, 1);
  if (absl::IsUnavailable(status)) status = Call(client, 1);  // The old connection's end.
  EXPECT_THAT(status, FailsWith(Code::kFailedPrecondition, "fingerprint"));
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
