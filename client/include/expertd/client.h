// The C++ client of expertd. This header needs only the standard library, so it can be used beside
// any version of gRPC or Abseil.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "expertd/tensor.h"
#include "expertd/tls_files.h"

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
  // HOST:PORT or unix:PATH, or several with commas between. Every address behind a name is used,
  // whether it is a replica or holds other layers or experts. Names are looked up again every 5 s.
  std::string target = "127.0.0.1:50051";
  // For each call, all its pieces and retries included.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long a call waits while no ready server can run its layer.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(2);
  // Servers that hold another checkpoint are ignored. By default it is the one first seen.
  std::string fingerprint;
  TlsFiles tls;
  // The name that servers' certificates must be valid for. By default, the target's host.
  std::string tls_server_name;
  // Whether a request that a server refuses or loses is sent again.
  bool retry = true;
  // Whether requests share long-lived streams. Otherwise each is a call to Forward, which is
  // slower.
  bool streams = true;
  // Whether a large call is cut up and spread over several connections. Otherwise it is cut only to
  // fit a message.
  bool stripes = true;
  // If set, a thread that waits for a call or for Describe asks this every 20 ms. True cancels it.
  std::function<bool()> interrupted;
  // As ModelInfo::digests. Servers whose weights differ from these in any byte are ignored. For a
  // layer that is not listed, they are those first seen.
  std::map<int, std::string> digests;
};

// One address behind the targets.
struct ServerInfo {
  std::string address;
  Status status;  // The rest is set only if this is OK.
  std::string fingerprint;
  std::vector<int> layers;
  int first_expert = 0;
  int experts_held = 0;
  std::string numerics;
  std::string digest;
  std::string ignored_because;  // Empty if it holds the weights that the client uses.
};

// The fields of `expertd.v1.DescribeResponse`, for the ready servers together: `layers` are all
// that any holds, the experts are those of the layer with the fewest, `weight_bytes` is a sum, and
// `device` and `numerics` are the first server's.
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
  std::int64_t weight_bytes = 0;
  std::vector<ServerInfo> servers;
  std::string numerics;
  std::vector<std::string> options;
  // For each layer whose experts are all held, a hash of every byte of its weights.
  std::map<int, std::string> digests;
  std::string model_name;
  std::vector<int> model_layers;
  // Those of `model_layers` for which no ready server, or set of them, holds every expert.
  std::vector<int> missing_layers;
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

struct ForwardStats {
  double round_trip_seconds = 0;  // From Submit until the call was done.
  // As the server measured them; for a large call, those of the piece that came back last.
  double queue_seconds = 0;
  double compute_seconds = 0;
  int batch_tokens = 0;       // Of the largest batch that the call took part in.
  int retries = 0;            // Requests that were sent again.
  std::uint64_t call_id = 0;  // As in a server's log of slow calls.
};

class Call;

// A call that goes on in the background. Its buffers must last until it is done. Destroying it
// cancels it, and returns once the buffers are no longer in use. Thread-safe.
class PendingCall {
 public:
  PendingCall() = default;
  PendingCall(PendingCall&&) noexcept = default;
  PendingCall& operator=(PendingCall other) noexcept;
  ~PendingCall();

  bool Done() const;

  // Unless it is done, it ends with kCancelled. Wait still tells when the buffers are free.
  void Cancel() const;

  // Blocks until it is done. After a failure the outputs may be partly written.
  Status Wait(ForwardStats* stats = nullptr) const;

 private:
  friend class Client;

  std::shared_ptr<Call> call_;
  Status refusal_;  // If it never started.
};

// Thread-safe. It connects at the first call. A call is a pure function, so after a full queue or a
// lost server it is sent again within its deadline, to another replica if there is one.
class Client {
 public:
  explicit Client(ClientOptions options = {});
  ~Client();
  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  // Succeeds if any server is ready. It fills `info.servers` even if none is.
  Status Describe(ModelInfo& info) const;

  // Starts to fill `call.output`. A tensor of any size will do: large ones travel in pieces.
  [[nodiscard]] PendingCall Submit(const ForwardCall& call) const;

  // Submit and Wait, a little faster.
  Status Forward(const ForwardCall& call, ForwardStats* stats = nullptr) const;

 private:
  class Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace expertd
