// The C++ client of expertd. This header needs only the standard library, so it can be used beside
// any version of gRPC or Abseil.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "expertd/tensor.h"

namespace expertd {

// gRPC's status codes.
enum class StatusCode : std::uint8_t {
  kOk = 0,
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kDeadlineExceeded = 4,
  kNotFound = 5,
  kAlreadyExists = 6,
  kPermissionDenied = 7,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
  kOutOfRange = 11,
  kUnimplemented = 12,
  kInternal = 13,
  kUnavailable = 14,
  kDataLoss = 15,
  kUnauthenticated = 16,
};

struct [[nodiscard]] Status {
  StatusCode code = StatusCode::kOk;
  std::string message;

  bool ok() const { return code == StatusCode::kOk; }
  // Such as "NOT_FOUND: layer 9 is not held here; the layers held are 0-3".
  std::string ToString() const;
};

struct ClientOptions {
  std::string target = "127.0.0.1:50051";
  // For each call, all its pieces included.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long a call keeps trying a server that refuses connections.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(2);
};

// The fields of `expertd.v1.DescribeResponse`.
struct ModelInfo {
  std::string version;
  std::string family;
  std::string fingerprint;
  std::string device;
  std::vector<int> layers;
  int hidden_size = 0;
  int expert_width = 0;
  int num_experts = 0;
  int top_k = 0;
  DType compute_dtype = DType::kBF16;
  int max_batch_tokens = 0;
  std::int64_t max_message_bytes = 0;
  int max_top_k = 0;
  int first_expert = 0;
  int experts_held = 0;
  int latent_size = 0;
  int shared_width = 0;
  bool needs_router_input = false;
  std::vector<std::string> formats;
};

// Each token's experts and their weights, [..., K] in I32 and F32.
struct RouteBuffers {
  MutableTensorView ids;
  MutableTensorView weights;
};

// The fields of `expertd.v1.ForwardRequest`, which says how they combine. Here all leading
// dimensions count tokens, and must be the same in every tensor.
struct ForwardCall {
  int layer = 0;
  TensorView hidden_states;  // [..., H]
  MutableTensorView output;  // [..., H] in BF16, F16 or F32.
  std::optional<TensorView> hidden_scales;
  std::optional<TensorView> router_input;
  std::optional<TensorView> router_logits;
  std::optional<TensorView> topk_ids;
  std::optional<TensorView> topk_weights;
  bool routed_only = false;
  bool allow_partial = false;
  std::optional<RouteBuffers> routes_used;
};

// As the server measured them. Times are summed over a large call's pieces.
struct ForwardStats {
  double queue_seconds = 0;
  double compute_seconds = 0;
  int batch_tokens = 0;  // Of the largest batch that the call took part in.
};

// Thread-safe. It connects at the first call, and from then on accepts answers only from the
// checkpoint that it first saw.
class Client {
 public:
  explicit Client(ClientOptions options = {});
  ~Client();
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  Status Describe(ModelInfo& info) const;

  // Blocks until `call.output` is filled. A tensor of any size will do: large ones travel in
  // pieces. After a failure the outputs may be partly written.
  Status Forward(const ForwardCall& call, ForwardStats* stats = nullptr) const;

 private:
  class Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace expertd
