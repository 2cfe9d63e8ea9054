// Calls through a Unix socket and shared memory, from the real client and from a broken one.
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>

#include "base/shared_memory.h"
#include "expertd/shared_buffer.h"
#include "expertd/v1/expertd.pb.h"
#include "net/unix_socket.h"
#include "proto/codec.h"
#include "proto/local_protocol.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"
#include "tests/support/dice.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

using local::Notice;

constexpr int kWidth = kServedSpec.hidden_size;
constexpr const char* kSharedRequests = "expertd_shared_memory_requests_total";

std::unique_ptr<Server> ServeOnSocket(std::unique_ptr<Backend> backend,
                                      Server::Options options = LocalOptions()) {
  static int sockets = 0;
  options.local_listen =
      Address::OfSocket(absl::StrCat(testing::TempDir(), "expertd-", getpid(), "-", ++sockets))
          .value();
  return ServeLocally(std::move(backend), std::move(options));
}

std::string SocketOf(const Server& server) {
  return server.options().local_listen.value_or(Address()).Text();
}

// Repeats a call until none of it goes by gRPC.
bool WarmUp(Server& server, const Client& client, const ForwardCall& call) {
  const auto by_grpc = [&] {
    return MetricOf(server, R"(expertd_requests_total{status="OK"})") -
           MetricOf(server, kSharedRequests);
  };
  return Eventually([&] {
    const double before = by_grpc();
    return client.Forward(call).ok() && by_grpc() == before;
  });
}

class SharedFloats {
 public:
  explicit SharedFloats(std::span<const float> values) {
    EXPECT_TRUE(buffer_.Allocate(values.size_bytes()).ok());
    std::ranges::copy(values, span().begin());
  }

  std::span<float> span() const {
    return {reinterpret_cast<float*>(buffer_.bytes().data()),
            buffer_.bytes().size() / sizeof(float)};
  }

 private:
  SharedBuffer buffer_;
};

// Speaks the protocol by hand.
class RawCaller {
 public:
  static constexpr std::uint64_t kTensors = 1;
  static constexpr int kTensorBytes = 64 << 10;

  explicit RawCaller(const Server& server)
      : socket_(ConnectToPath(server.options().local_listen.value_or(Address()).socket_path)),
        board_(Share(local::kBoardRegion, sizeof(local::Board))),
        tensors_(Share(kTensors, kTensorBytes)) {}

  local::Board& board() const { return *reinterpret_cast<local::Board*>(board_.bytes().data()); }
  std::span<std::byte> board_bytes() const { return board_.bytes(); }
  std::span<std::byte> tensors() const { return tensors_.bytes(); }

  void Notify(const Notice& notice, const FileDescriptor& file = {}) const {
    SendMessage(socket_, std::as_bytes(std::span(&notice, 1)), file);
  }

  bool Offer(std::uint64_t region, const FileDescriptor& file) const {
    Notify({.kind = Notice::Kind::kOffer, .region = region}, file);
    Notice answer;
    FileDescriptor none;
    EXPECT_TRUE(Eventually([&] {
      ReceiveMessage(socket_, std::as_writable_bytes(std::span(&answer, 1)), none);
      return answer.kind != Notice::Kind::kWake;
    }));
    return answer.kind == Notice::Kind::kAccept;
  }

  // A valid request of 4 tokens, with routes of zeros.
  local::Request& Prepare(int slot) const {
    using Fields = v1::ForwardRequest;
    constexpr std::uint64_t kRowsBytes = sizeof(float) * 4 * kWidth;
    constexpr std::uint64_t kRouteBytes = sizeof(float) * 4 * 2;
    Fields header;
    header.set_layer(0);
    Describe({Fields::kHiddenStatesFieldNumber, DType::kF32, {4, kWidth}}, header);
    Describe({Fields::kTopkIdsFieldNumber, DType::kI32, {4, 2}}, header);
    Describe({Fields::kTopkWeightsFieldNumber, DType::kF32, {4, 2}}, header);
    local::Request& request = board().slots[slot].request;
    request.inputs = {{{Fields::kHiddenStatesFieldNumber, kTensors, 0, kRowsBytes},
                       {Fields::kTopkIdsFieldNumber, kTensors, kRowsBytes, kRouteBytes},
                       {Fields::kTopkWeightsFieldNumber, kTensors, kRowsBytes, kRouteBytes}}};
    request.outputs = {
        {{v1::ForwardResponse::kOutputFieldNumber, kTensors, 2 * kRowsBytes, kRowsBytes}}};
    request.header.size = header.SerializeAsString().copy(request.header.bytes.data(), 1000);
    return request;
  }

  void Ring(int slot) const {
    ++board().requested[slot];
    Notify({});
  }

  absl::Status Call(int slot) const {
    Ring(slot);
    EXPECT_TRUE(Eventually([&] { return board().answered[slot] == board().requested[slot]; }));
    const local::Header& header = board().slots[slot].response.header;
    v1::ForwardResponse response;
    EXPECT_TRUE(response.ParseFromArray(header.bytes.data(), static_cast<int>(header.size)));
    return StatusOf(response);
  }

 private:
  Mapping Share(std::uint64_t region, std::int64_t bytes) const {
    const FileDescriptor file = CreateSharedMemory(bytes).value();
    EXPECT_TRUE(Offer(region, file));
    return Mapping::Of(file, bytes).value();
  }

  FileDescriptor socket_;
  Mapping board_;
  Mapping tensors_;
};

class SharedMemory : public DeviceTest {};

EXPERTD_ON_EVERY_DEVICE(SharedMemory);

TEST_P(SharedMemory, GivesTheBitsOfGrpcFromAnyMemory) {
  const auto server = ServeOnSocket(NewBackend());
  const Client client({.target = SocketOf(*server)});
  for (const int tokens : {1, 9, 700}) {
    const std::vector<float> x = RandomTokens(kServedSpec, tokens, 1);
    const std::vector<float> expected = Forward(ClientOf(*server), 1, x).value();
    std::vector<float> output = x;
    const SharedFloats shared_x(x);
    const SharedFloats shared_output(x);
    for (const std::span<const float> from :
         {std::span(x), std::span<const float>(shared_x.span())}) {
      for (const std::span<float> to : {std::span(output), shared_output.span()}) {
        const ForwardCall call = CallFor(1, from, to);
        ASSERT_TRUE(WarmUp(*server, client, call));
        std::ranges::fill(to, 0);
        ASSERT_THAT(ToAbsl(client.Forward(call)), IsOk());
        EXPECT_TRUE(SameBits(to, expected)) << tokens;
      }
    }
    ASSERT_THAT(ToAbsl(client.Forward(CallFor(1, shared_x.span(), shared_x.span()))), IsOk());
    EXPECT_TRUE(SameBits(shared_x.span(), expected)) << tokens;
  }
}

TEST_P(SharedMemory, ACallerThatScribblesHarmsNobody) {
  const auto server = ServeOnSocket(NewBackend());
  const Client client({.target = SocketOf(*server)});
  const std::vector<float> x = RandomTokens(kServedSpec, 4, 1);
  const std::vector<float> expected = Forward(ClientOf(*server), 0, x).value();
  std::vector<float> output = x;
  ASSERT_TRUE(WarmUp(*server, client, CallFor(0, x, output)));
  Dice dice(1);
  const auto scribble = [&](std::span<std::byte> bytes, int count) {
    for (int i = 0; i < count; ++i) {
      bytes[dice.Below(bytes.size())] =
          static_cast<std::byte>(dice.Pick({0, 1, 255, dice.Below(256)}));
    }
  };
  for (int session = 0; session < 30; ++session) {
    const RawCaller broken(*server);
    for (int round = 0; round < 20; ++round) {
      const PendingCall neighbour = client.Submit(CallFor(0, x, output));
      for (int i = 0; i < 10; ++i) {
        const int slot = dice.Below(local::kSlots);
        local::Request& request = broken.Prepare(slot);
        const auto used = std::as_writable_bytes(std::span(&request, 1))
                              .first(offsetof(local::Request, header.bytes) + request.header.size);
        scribble(used, dice.Below(3));
        broken.Ring(slot);
        scribble(used, dice.Below(2));
        scribble(broken.tensors().first(8 << 10), 50);
        scribble(broken.board_bytes().first(offsetof(local::Board, slots)), dice.Below(2));
      }
      if (dice.OneIn(10)) {
        broken.Notify({.kind = static_cast<Notice::Kind>(dice.Below(6)),
                       .region = static_cast<std::uint64_t>(dice.Below(3))});
      }
      ASSERT_THAT(ToAbsl(neighbour.Wait()), IsOk());
      ASSERT_TRUE(SameBits(output, expected));
    }
  }
  EXPECT_GT(MetricOf(*server, R"(expertd_rejections_total{reason="invalid"})"), 100);
  EXPECT_GT(MetricOf(*server, kSharedRequests), 1500);
  EXPECT_TRUE(Reaches(*server, "expertd_queue_bytes", 0));
}

TEST(SharedRegions, AreRefusedUnlessTheyAreSafeAndFit) {
  const auto server = ServeOnSocket(std::make_unique<FakeBackend>());
  {
    const RawCaller caller(*server);
    const FileDescriptor unsealed(memfd_create("unsealed", 0));
    ASSERT_EQ(ftruncate(unsealed.get(), 4096), 0);
    EXPECT_FALSE(caller.Offer(2, unsealed));
    const FileDescriptor hollow = CreateSharedMemory(1 << 20).value();
    ASSERT_EQ(fallocate(hollow.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 20), 0);
    EXPECT_FALSE(caller.Offer(2, hollow));
    EXPECT_FALSE(caller.Offer(2, FileDescriptor(open("/dev/zero", O_RDWR))));
    EXPECT_FALSE(caller.Offer(2, {}));
    EXPECT_FALSE(caller.Offer(2, CreateSharedMemory(LocalOptions().queue_bytes / 2).value()));
    EXPECT_FALSE(
        caller.Offer(local::kBoardRegion, CreateSharedMemory(sizeof(local::Board)).value()));

    caller.Prepare(0);
    EXPECT_THAT(caller.Call(0), IsOk());
    caller.Prepare(0).outputs[0].offset = RawCaller::kTensorBytes - local::kTensorAlignment;
    EXPECT_THAT(caller.Call(0), IsInvalid("within a shared region"));
    caller.Prepare(0).outputs[0].bytes = 1;
    EXPECT_THAT(caller.Call(0), IsInvalid("output: expected room"));

    // Each session numbers its own regions.
    const RawCaller other(*server);
    EXPECT_TRUE(other.Offer(7, CreateSharedMemory(RawCaller::kTensorBytes).value()));
    caller.Prepare(0).inputs[0].region = 7;
    EXPECT_THAT(caller.Call(0), IsInvalid("no shared region 7"));
  }
  EXPECT_TRUE(Reaches(*server, "expertd_shared_memory_bytes", 0));
}

TEST(SharedRegions, AServerThatWritesLateCannotReachTheCallersBuffer) {
  auto* const backend = new FakeBackend();
  const auto server = ServeOnSocket(std::unique_ptr<Backend>(backend));
  const Client client({.target = SocketOf(*server)});
  const std::vector<float> x = RandomTokens(kServedSpec, 4, 1);
  const SharedFloats output(x);
  const ForwardCall call = CallFor(0, x, output.span());
  const auto servers_output = [&] {
    return backend->last_batch().segments[0].output.Row<float>(0);
  };
  const auto is_written_in_place = [&] {
    EXPECT_THAT(ToAbsl(client.Forward(call)), IsOk());
    output.span()[0] = 42;
    return *servers_output() == 42;
  };
  ASSERT_TRUE(Eventually(is_written_in_place));

  const std::size_t batches = backend->AwaitBatches(0).size();
  backend->Stall();
  const PendingCall abandoned = client.Submit(call);
  backend->AwaitBatches(batches + 1);
  abandoned.Cancel();
  EXPECT_TRUE(absl::IsCancelled(ToAbsl(abandoned.Wait())));
  *servers_output() = 7;
  EXPECT_EQ(output.span()[0], 42);
  backend->Resume();
  EXPECT_TRUE(Eventually(is_written_in_place));
}

TEST(SharedRegions, WithNoRoomForThemCallsGoByGrpc) {
  Server::Options options = LocalOptions();
  options.queue_bytes = 256 << 10;
  const auto server = ServeOnSocket(std::make_unique<FakeBackend>(), options);
  const Client client({.target = SocketOf(*server), .retry = false});
  for (int i = 0; i < 20; ++i)
    EXPECT_THAT(Forward(client, 0, RandomTokens(kServedSpec, 4, 1)), IsOk());
  EXPECT_EQ(MetricOf(*server, kSharedRequests), 0);
}

}  // namespace
}  // namespace expertd
