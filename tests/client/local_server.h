// A real server inside the test, and calls to it with plain vectors.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "client/public_status.h"
#include "expertd/client.h"
#include "model/demo.h"
#include "server/server.h"
#include "tests/support/matchers.h"

namespace expertd {

inline constexpr LayerSpec kServedSpec = kPresets[0].spec;

inline Server::Options LocalOptions() {
  return {.layers = {0, 1},
          .listen = {.host = "127.0.0.1"},
          .max_batch_tokens = 1024,
          .queue_bytes = 64 << 20,
          .rpc_threads = 2};
}

inline std::unique_ptr<Server> ListenLocally(std::unique_ptr<Backend> backend,
                                             Server::Options options, int model_layers = 2) {
  Model model = {.family = "test", .weights = CreateDemoWeights(kServedSpec, model_layers)};
  return Server::Listen(std::move(model), std::move(backend), std::move(options)).value();
}

inline std::unique_ptr<Server> ServeLocally(std::unique_ptr<Backend> backend,
                                            Server::Options options = LocalOptions(),
                                            int model_layers = 2) {
  auto server = ListenLocally(std::move(backend), std::move(options), model_layers);
  EXPECT_THAT(server->Load(nullptr), IsOk());
  return server;
}

inline Client ClientOf(const Server& server, ClientOptions options = {}) {
  options.target = server.options().listen.Text();
  return Client(std::move(options));
}

// The value of one line of the server's metrics, such as `expertd_requests_total{status="OK"}`.
inline double MetricOf(Server& server, const std::string& series) {
  const std::string page = server.metrics().Scrape();
  const std::size_t line = page.find("\n" + series + " ");
  return std::stod(page.substr(line == std::string::npos ? line : line + series.size() + 2));
}

// Whether `condition` comes to hold within a generous time.
template <typename Condition>
bool Eventually(const Condition& condition) {
  const Clock::time_point end = Clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (Clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

inline bool Reaches(Server& server, const std::string& series, double value) {
  return Eventually([&] { return MetricOf(server, series) == value; });
}

inline ForwardCall CallFor(int layer, std::span<const float> x, std::span<float> output) {
  const Shape shape = {std::ssize(x) / kServedSpec.hidden_size, kServedSpec.hidden_size};
  return {.layer = layer,
          .hidden_states = {DType::kF32, shape, std::as_bytes(x)},
          .output = {DType::kF32, shape, std::as_writable_bytes(output)}};
}

inline absl::StatusOr<std::vector<float>> Forward(const Client& client, int layer,
                                                  std::span<const float> x,
                                                  ForwardStats* stats = nullptr) {
  std::vector<float> output(x.size());
  const Status status = client.Forward(CallFor(layer, x, output), stats);
  if (!status.ok()) return ToAbsl(status);
  return output;
}

}  // namespace expertd
