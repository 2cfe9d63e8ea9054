// A real server inside the test, and calls to it with plain vectors.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "expertd/client.h"
#include "server/checkpoint/demo.h"
#include "server/server.h"
#include "tests/support/matchers.h"

namespace expertd {

inline constexpr LayerSpec kServedSpec = kPresets[0].spec;

inline Server::Options LocalOptions() {
  return {.layers = {0, 1},
          .listen = {.host = "127.0.0.1"},
          .metrics_listen = {.host = "127.0.0.1"},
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

inline Client ClientOf(const Server& server) {
  return Client({.target = server.options().listen.Text()});
}

inline absl::Status ToAbsl(const Status& status) {
  return {static_cast<absl::StatusCode>(status.code), status.message};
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
