// Calls in CUDA streams and graphs, to a real server. The driver is mock_driver.cc, unless NVIDIA's
// is preloaded: LD_PRELOAD=/path/to/libcuda.so.1.
#include "expertd/cuda_caller.h"

#include <cuda.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>

#include "kernels/cpu/cpu_backend.h"
#include "tests/client/local_server.h"
#include "tests/support/devices.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

using Code = absl::StatusCode;

constexpr int kHidden = kServedSpec.hidden_size;
constexpr int kOwnBufferTokens = 3;
constexpr int kSharedBufferTokens = 150;

void Must(CUresult result) { EXPECT_EQ(result, CUDA_SUCCESS); }

// Rows in the GPU's memory. They start `offset` bytes past an aligned address.
template <typename Element>
class DeviceRows {
 public:
  DeviceRows(DType dtype, std::int64_t rows, int width, int offset = 0)
      : dtype_(dtype), shape_{rows, width}, size_(rows * width) {
    Must(cuMemAlloc(&allocation_, bytes() + offset + 1));
    data_ = allocation_ + offset;
  }
  ~DeviceRows() { Must(cuMemFree(allocation_)); }
  DeviceRows(const DeviceRows&) = delete;
  DeviceRows& operator=(const DeviceRows&) = delete;

  MutableTensorView view() const {
    return {dtype_, shape_, {std::bit_cast<std::byte*>(data_), bytes()}};
  }

  void Write(const std::vector<Element>& values) const {
    Must(cuMemcpy(data_, std::bit_cast<CUdeviceptr>(values.data()), bytes()));
    Must(cuCtxSynchronize());
  }

  std::vector<Element> Read() const {
    std::vector<Element> values(size_);
    Must(cuMemcpy(std::bit_cast<CUdeviceptr>(values.data()), data_, bytes()));
    return values;
  }

 private:
  std::size_t bytes() const { return size_ * sizeof(Element); }

  DType dtype_;
  Shape shape_;
  std::size_t size_;
  CUdeviceptr allocation_ = 0;
  CUdeviceptr data_ = 0;
};

class Stream {
 public:
  Stream() { Must(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING)); }
  ~Stream() { Must(cuStreamDestroy(stream_)); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  CUstream get() const { return stream_; }
  void Wait() const { Must(cuStreamSynchronize(stream_)); }

 private:
  CUstream stream_ = nullptr;
};

// Layer 0 and then layer 1, on its output.
class TwoLayers {
 public:
  explicit TwoLayers(int tokens, int offset = 0)
      : tokens_(tokens),
        x_(DType::kF32, tokens, kHidden, offset),
        between_(DType::kF32, tokens, kHidden),
        output_(DType::kF32, tokens, kHidden, offset) {}
  ~TwoLayers() {
    if (graph_ != nullptr) Must(cuGraphExecDestroy(graph_));
  }
  TwoLayers(const TwoLayers&) = delete;
  TwoLayers& operator=(const TwoLayers&) = delete;

  void Enqueue(const CudaCaller& caller, const Stream& stream) const {
    for (const ForwardCall& call : {ForwardCall{0, AsConst(x_.view()), between_.view()},
                                    ForwardCall{1, AsConst(between_.view()), output_.view()}}) {
      EXPECT_THAT(ToAbsl(caller.Enqueue(call, stream.get())), IsOk());
    }
  }

  void Capture(const CudaCaller& caller, const Stream& stream) {
    CUgraph graph = nullptr;
    Must(cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL));
    Enqueue(caller, stream);
    Must(cuStreamEndCapture(stream.get(), &graph));
    Must(cuGraphInstantiate(&graph_, graph, 0));
    Must(cuGraphDestroy(graph));
  }

  void Replay(const Stream& stream) const { Must(cuGraphLaunch(graph_, stream.get())); }

  void SetInput(int seed) const { x_.Write(RandomTokens(kServedSpec, tokens_, seed)); }

  testing::AssertionResult Matches(const Client& client) const {
    const auto between = Forward(client, 0, x_.Read()).value();
    return SameBits(output_.Read(), Forward(client, 1, between).value());
  }

  bool IsAllNan() const {
    return std::ranges::all_of(output_.Read(), [](float value) { return std::isnan(value); });
  }

 private:
  int tokens_;
  DeviceRows<float> x_;
  DeviceRows<float> between_;
  DeviceRows<float> output_;
  CUgraphExec graph_ = nullptr;
};

class CudaCalls : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    CUcontext context = nullptr;
    Must(cuInit(0));
    Must(cuDevicePrimaryCtxRetain(&context, 0));
    Must(cuCtxSetCurrent(context));
  }

  absl::Status Finish(const CudaCaller& caller) const {
    stream_.Wait();
    return ToAbsl(caller.TakeFailure());
  }

  std::unique_ptr<Server> server_ = ServeLocally(cpu::CreateCpuBackend(2));
  std::shared_ptr<const Client> client_ = std::make_shared<Client>(ClientOf(*server_));
  CudaCaller caller_{client_};
  Stream stream_;
};

TEST_F(CudaCalls, QueuedCallsOfAnySizeAndAlignmentHaveTheBitsOfBlockingOnes) {
  std::deque<TwoLayers> models;
  for (const int tokens : {0, 1, 40, 2, 1100, 7}) {
    for (const int offset : {0, 4}) models.emplace_back(tokens, offset).SetInput(tokens + offset);
  }
  for (const TwoLayers& model : models) model.Enqueue(caller_, stream_);
  ASSERT_THAT(Finish(caller_), IsOk());
  for (const TwoLayers& model : models) EXPECT_TRUE(model.Matches(*client_));
}

TEST_F(CudaCalls, RoutesGoOutAndComeBack) {
  constexpr int kTokens = 5;
  const DeviceRows<float> x(DType::kF32, kTokens, kHidden);
  const DeviceRows<float> routed(DType::kF32, kTokens, kHidden);
  const DeviceRows<float> given(DType::kF32, kTokens, kHidden);
  const DeviceRows<std::int32_t> ids(DType::kI32, kTokens, kServedSpec.top_k);
  const DeviceRows<float> weights(DType::kF32, kTokens, kServedSpec.top_k);
  x.Write(RandomTokens(kServedSpec, kTokens, 1));
  for (const ForwardCall& call : {ForwardCall{.hidden_states = AsConst(x.view()),
                                              .output = routed.view(),
                                              .routes_used = {{ids.view(), weights.view()}}},
                                  ForwardCall{.hidden_states = AsConst(x.view()),
                                              .output = given.view(),
                                              .topk_ids = AsConst(ids.view()),
                                              .topk_weights = AsConst(weights.view())}}) {
    ASSERT_THAT(ToAbsl(caller_.Enqueue(call, stream_.get())), IsOk());
  }
  ASSERT_THAT(Finish(caller_), IsOk());
  EXPECT_TRUE(SameBits(routed.Read(), Forward(*client_, 0, x.Read()).value()));
  EXPECT_TRUE(SameBits(given.Read(), routed.Read()));
}

TEST_F(CudaCalls, TensorsThatDisagreeAreRefusedAtOnce) {
  const DeviceRows<float> x(DType::kF32, 2, kHidden);
  const DeviceRows<float> output(DType::kF32, 3, kHidden);
  EXPECT_THAT(ToAbsl(caller_.Enqueue({0, AsConst(x.view()), output.view()}, stream_.get())),
              FailsWith(Code::kInvalidArgument, "output: expected the leading dimensions"));
  EXPECT_THAT(Finish(caller_), IsOk());
}

// Each capture outgrows the shared buffer of the one before, which must stay.
TEST_F(CudaCalls, GraphsFromOneStreamCanBeReplayedSideBySide) {
  const auto sizes = {kOwnBufferTokens, kOwnBufferTokens, kSharedBufferTokens, kSharedBufferTokens,
                      2 * kSharedBufferTokens};
  std::deque<TwoLayers> models;
  for (const int tokens : sizes) models.emplace_back(tokens).Capture(caller_, stream_);
  const std::deque<Stream> streams(sizes.size());
  int seed = 0;
  for (int round = 0; round < 8; ++round) {
    for (const TwoLayers& model : models) model.SetInput(++seed);
    for (std::size_t i = 0; i < models.size(); ++i) models[i].Replay(streams[i]);
    for (const Stream& stream : streams) stream.Wait();
    ASSERT_THAT(ToAbsl(caller_.TakeFailure()), IsOk());
    for (const TwoLayers& model : models) ASSERT_TRUE(model.Matches(*client_)) << round;
  }
}

TEST_F(CudaCalls, AGraphKeepsItsClientForAsLongAsItLives) {
  auto model = std::make_unique<TwoLayers>(kOwnBufferTokens);
  auto client = std::make_shared<Client>(ClientOf(*server_));
  const std::weak_ptr<Client> watched = client;
  model->Capture(CudaCaller(std::move(client)), stream_);
  model->SetInput(1);
  model->Replay(stream_);
  stream_.Wait();
  EXPECT_TRUE(model->Matches(*client_));
  model.reset();
  EXPECT_TRUE(Eventually([&] { return watched.expired(); }));
}

TEST_F(CudaCalls, ASilentServerReleasesTheStreamAtTheDeadlineAndLaterCallsAreNotSent) {
  for (const int tokens : {kOwnBufferTokens, kSharedBufferTokens}) {
    auto* backend = new FakeBackend();
    const auto server = ServeLocally(std::unique_ptr<Backend>(backend));
    const CudaCaller caller(
        std::make_shared<Client>(ClientOf(*server, {.timeout = std::chrono::seconds(1)})));
    TwoLayers model(tokens);
    model.Capture(caller, stream_);
    backend->Stall();
    model.Replay(stream_);
    stream_.Wait();
    EXPECT_TRUE(model.IsAllNan());
    backend->Resume();
    model.Replay(stream_);
    EXPECT_THAT(Finish(caller), FailsWith(Code::kDeadlineExceeded, ""));
    EXPECT_TRUE(model.IsAllNan());

    model.Replay(stream_);
    EXPECT_THAT(Finish(caller), IsOk());
    EXPECT_FALSE(model.IsAllNan());
  }
}

TEST_F(CudaCalls, AFailureStaysWithItsOwnCaller) {
  const TwoLayers model(kOwnBufferTokens);
  const DeviceRows<float> x(DType::kF32, 1, kHidden);
  const CudaCaller other(client_);
  model.SetInput(1);
  ASSERT_THAT(ToAbsl(other.Enqueue({9, AsConst(x.view()), x.view()}, stream_.get())), IsOk());
  model.Enqueue(caller_, stream_);
  EXPECT_THAT(Finish(caller_), IsOk());
  EXPECT_TRUE(model.Matches(*client_));
  EXPECT_THAT(Finish(other), FailsWith(Code::kNotFound, "layer 9"));
}

}  // namespace
}  // namespace expertd
