// Usage: forward [HOST:PORT]
// Passes four tokens through every layer of a server, and prints the mean size of each output.
#include <cmath>
#include <iostream>
#include <span>
#include <vector>

#include "expertd/client.h"

int main(int argc, char** argv) {
  const expertd::Client client({.target = argc > 1 ? argv[1] : "127.0.0.1:50051"});
  expertd::ModelInfo model;
  if (const expertd::Status status = client.Describe(model); !status.ok()) {
    std::cerr << status.ToString() << "\n";
    return 1;
  }

  const expertd::Shape shape = {4, model.hidden_size};
  std::vector<float> x(shape[0] * shape[1]);
  std::vector<float> y(x.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i % 17) / 8 - 1;

  for (const int layer : model.layers) {
    expertd::ForwardCall call = {
        .layer = layer,
        .hidden_states = {expertd::DType::kF32, shape, std::as_bytes(std::span(x))},
        .output = {expertd::DType::kF32, shape, std::as_writable_bytes(std::span(y))},
    };
    if (model.needs_router_input) call.router_input = call.hidden_states;
    if (const expertd::Status status = client.Forward(call); !status.ok()) {
      std::cerr << status.ToString() << "\n";
      return 1;
    }
    double sum = 0;
    for (const float value : y) sum += std::abs(value);
    std::cout << "layer " << layer << ": " << sum / static_cast<double>(y.size()) << "\n";
  }
}
