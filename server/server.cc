#include "server/server.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "proto/codec.h"
#include "server/checkpoint/fingerprint.h"
#include "server/rpc/rpc_server.h"

namespace expertd {
namespace {

absl::StatusOr<v1::DescribeResponse> Describe(const Model& model, const Backend& backend,
                                              const Residency& residency) {
  const LayerSpec& spec = residency.spec;
  v1::DescribeResponse description;
  description.set_version(EXPERTD_VERSION);
  description.set_family(model.family);
  EXPERTD_ASSIGN_OR_RETURN(*description.mutable_fingerprint(), Fingerprint(*model.weights));
  description.set_device(backend.device());
  for (const auto& [layer, formats] : residency.layers) {
    description.add_layers(layer);
    const std::string format = FormatName(formats[Product::kUp], spec.compute_type);
    if (std::ranges::count(description.formats(), format) == 0) description.add_formats(format);
  }
  description.set_first_expert(residency.experts.first);
  description.set_experts_held(residency.experts.count);
  description.set_latent_size(spec.latent_size);
  description.set_shared_width(spec.shared_width);
  description.set_needs_router_input(spec.router.separate_input);
  description.set_hidden_size(spec.hidden_size);
  description.set_expert_width(spec.expert_width);
  description.set_num_experts(spec.num_experts);
  description.set_top_k(spec.top_k);
  description.set_compute_dtype(ToWire(spec.compute_type));
  description.set_max_batch_tokens(residency.budget.tokens);
  description.set_max_message_bytes(kMaxMessageBytes);
  description.set_max_top_k(kMaxTopK);
  return description;
}

}  // namespace

Server::Server(Model model, std::unique_ptr<Backend> backend, Options options)
    : model_(std::move(model)),
      backend_(std::move(backend)),
      options_(std::move(options)),
      residency_(*model_.weights, options_.layers, options_.max_batch_tokens, options_.experts),
      metrics_([this] { return pool_->bytes_in_use(); }),
      engine_(*backend_, {.budget = residency_.budget,
                          .on_batch = [this](const Batch& batch) { metrics_.RecordBatch(batch); },
                          .on_device_lost =
                              [this] {
                                rpc_->SetServing(false);
                                options_.on_device_lost();
                              }}) {}

Server::~Server() { engine_.Drain(); }

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(Model model,
                                                       std::unique_ptr<Backend> backend,
                                                       Options options) {
  std::unique_ptr<Server> server(
      new Server(std::move(model), std::move(backend), std::move(options)));
  EXPERTD_RETURN_IF_ERROR(server->Open());
  return server;
}

absl::Status Server::Open() {
  EXPERTD_ASSIGN_OR_RETURN(auto description, Describe(model_, *backend_, residency_));
  EXPERTD_ASSIGN_OR_RETURN(HostMemory memory, backend_->AllocateHost(options_.queue_bytes));
  pool_ = std::make_shared<BufferPool>(std::move(memory), options_.queue_bytes);
  service_ = std::make_unique<ExpertsService>(std::move(description), engine_, *pool_, metrics_);
  EXPERTD_ASSIGN_OR_RETURN(
      rpc_, RpcServer::Start(options_.listen.Text(), *service_, options_.rpc_threads));
  options_.listen.port = rpc_->port();
  EXPERTD_ASSIGN_OR_RETURN(exposer_, Exposer::Start(options_.metrics_listen.Text(), metrics_));
  options_.metrics_listen.port = exposer_->port();
  return absl::OkStatus();
}

absl::Status Server::Load(const LoadProgress& progress) {
  EXPERTD_RETURN_IF_ERROR(backend_->Load(*model_.weights, residency_, progress));
  EXPERTD_RETURN_IF_ERROR(WarmUp());
  engine_.Open();
  rpc_->SetServing(true);
  return absl::OkStatus();
}

absl::Status Server::WarmUp() {
  const LayerSpec& spec = residency_.spec;
  Rows input = {.width = spec.hidden_size};
  EXPERTD_ASSIGN_OR_RETURN(const auto memory, pool_->Take(input.BytesOf(2)));
  input.data = memory.get();
  std::fill_n(input.data, input.BytesOf(1), std::byte{0});
  const Segment token = {.tokens = 1,
                         .input = input,
                         .router_input = spec.router.separate_input ? input : Rows{},
                         .output = {input.Row(1), input.dtype, input.width}};
  return backend_->Run({{.layer = options_.layers.front(), .top_k = spec.top_k}, {token}});
}

absl::Status Server::Drain() {
  rpc_->SetServing(false);
  engine_.Drain();
  const absl::Status end = engine_.Availability();
  return absl::IsInternal(end) ? end : absl::OkStatus();
}

}  // namespace expertd
