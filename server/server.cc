#include "server/server.h"

#include <algorithm>
#include <utility>

#include "base/polling.h"
#include "base/ranges.h"
#include "base/status.h"
#include "model/checkpoint/options.h"
#include "model/digest.h"
#include "model/fingerprint.h"
#include "proto/codec.h"
#include "server/rpc/ports.h"

namespace expertd {
namespace {

// Far above any real batch. A GPU's is well within a client's deadline, so that calls fail over.
constexpr Clock::duration kGpuBatchTimeout = std::chrono::seconds(10);
constexpr Clock::duration kCpuBatchTimeout = std::chrono::minutes(10);

// All but what only the load can tell.
absl::StatusOr<ServedModel> Describe(const Model& model, const Backend& backend,
                                     const Residency& residency, const std::string& name) {
  ServedModel served = {
      .name = name,
      .family = model.family,
      .spec = residency.spec,
      .overrides = residency.overrides,
      .options = OptionList(residency.spec, model.weights->layers(), residency.overrides),
      .all_layers = model.weights->layers(),
      .experts = residency.experts,
      .device = backend.device(),
      .numerics = backend.numerics() + " v" EXPERTD_VERSION,
      .max_batch_tokens = residency.budget.tokens,
      .max_message_bytes = kMaxMessageBytes};
  EXPERTD_ASSIGN_OR_RETURN(served.fingerprint, Fingerprint(*model.weights));
  for (const auto& [layer, formats] : residency.layers) {
    served.layers.push_back(layer);
    const std::string format = FormatName(backend.HeldAs(formats[Gemm::kUp]));
    if (!std::ranges::contains(served.formats, format)) served.formats.push_back(format);
  }
  return served;
}

}  // namespace

Server::Server(Model model, std::unique_ptr<Backend> backend, Options options)
    : model_(std::move(model)),
      backend_(std::move(backend)),
      options_(std::move(options)),
      residency_(*model_.weights, options_.layers, options_.max_batch_tokens, options_.experts),
      metrics_(residency_, options_.metrics),
      engine_(*backend_, EngineOptions()),
      ports_(std::make_unique<Ports>()) {}

Server::~Server() {
  engine_.Drain();
  Close();
}

bool Server::Polls() const { return ShouldPoll(/*cores_compute=*/!backend_->asynchronous()); }

Engine::Options Server::EngineOptions() {
  // With only some layers here, a convoy would leave the other servers idle.
  const bool whole = options_.layers == model_.weights->layers();
  return {.batching = {.budget = residency_.budget,
                       .layers = options_.layers,
                       .policy = whole ? Policy::kConvoy : Policy::kOldestFirst},
          .polls = Polls(),
          .batch_timeout = options_.batch_timeout.value_or(
              backend_->asynchronous() ? kGpuBatchTimeout : kCpuBatchTimeout),
          .on_batch = [this](const BatchReport& report) { metrics_.RecordBatch(report); },
          .on_device_lost =
              [this] {
                SetHealth(/*ready=*/false);
                options_.on_device_lost();
              }};
}

absl::StatusOr<std::unique_ptr<Server>> Server::Listen(Model model,
                                                       std::unique_ptr<Backend> backend,
                                                       Options options) {
  std::unique_ptr<Server> server(
      new Server(std::move(model), std::move(backend), std::move(options)));
  EXPERTD_RETURN_IF_ERROR(server->Open());
  return server;
}

absl::Status Server::Open() {
  // First, since the fingerprint reads from every expert, which on cold storage takes minutes.
  if (options_.health_listen) EXPERTD_RETURN_IF_ERROR(ports_->Open(*options_.health_listen, {}));
  EXPERTD_ASSIGN_OR_RETURN(served_, Describe(model_, *backend_, residency_, options_.model_name));
  EXPERTD_ASSIGN_OR_RETURN(HostMemory memory, backend_->AllocateHost(options_.queue_bytes));
  pool_ = std::make_shared<BufferPool>(std::move(memory), options_.queue_bytes);
  if (options_.local_listen) {
    caller_memory_ = std::make_unique<CallerMemory>(*backend_, options_.queue_bytes);
  }
  path_ = std::make_unique<RequestPath>(served_, engine_, *pool_, metrics_);
  EXPERTD_RETURN_IF_ERROR(ports_->Open(options_.listen, {.path = path_.get(),
                                                         .tls = options_.tls,
                                                         .threads = options_.rpc_threads,
                                                         .polls = Polls(),
                                                         .local_address = options_.local_listen,
                                                         .caller_memory = caller_memory_.get()}));
  AddGauges();
  if (!options_.metrics_listen) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(exposer_, Exposer::Start(*options_.metrics_listen, metrics_));
  options_.metrics_listen->port = exposer_->port();
  return absl::OkStatus();
}

void Server::AddGauges() {
  const auto one = [] { return 1; };
  metrics_.AddGauge("expertd_build_info", "The program's version.", one,
                    {{"version", EXPERTD_VERSION}});
  const ExpertRange& experts = residency_.experts;
  metrics_.AddGauge("expertd_model_info", "What the server holds.", one,
                    {{"model", served_.name},
                     {"family", served_.family},
                     {"fingerprint", served_.fingerprint},
                     {"device", served_.device},
                     {"layers", RangesText(options_.layers)},
                     {"experts", RangeText(experts.first, experts.count)}});
  metrics_.AddGauge("expertd_ready", "Whether requests are accepted.",
                    [this] { return engine_.Availability().ok() && ports_->serving(); });
  for (const auto& [file, member] : {std::pair("certificate", &TlsExpiry::certificate),
                                     std::pair("authority", &TlsExpiry::authority)}) {
    if (options_.tls.empty()) break;
    const auto read = [this, member] {
      return (ports_->tls_expiry().value_or(TlsExpiry()).*member).time_since_epoch().count();
    };
    metrics_.AddGauge("expertd_tls_expiry_timestamp_seconds", "When the TLS file in use expires.",
                      read, {{"file", file}});
  }
  metrics_.AddGauge("expertd_resident_bytes", "Device memory of the weights and scratch.",
                    [this] { return resident_bytes_.load(); });
  metrics_.AddGauge("expertd_queue_requests", "Requests that wait for the device.",
                    [this] { return engine_.waiting(); });
  metrics_.AddGauge("expertd_queue_bytes",
                    "Memory held by requests that are queued, running or being answered.",
                    [this] { return pool_->bytes_in_use(); });
  metrics_.AddGauge("expertd_shared_memory_bytes", "Memory that local callers have shared.",
                    [this] { return caller_memory_ ? caller_memory_->bytes_mapped() : 0; });
  metrics_.AddGauge("expertd_queue_capacity_bytes", "The most memory that requests may hold.",
                    [this] { return pool_->capacity(); });
}

void Server::SetHealth(bool ready) {
  const bool alive = engine_.state() != Engine::State::kLost;
  ports_->SetEngineHealth({.ready = ready && alive, .alive = alive});
}

absl::Status Server::Load(const LoadProgress& progress) {
  const HashingSource weights(*model_.weights);
  EXPERTD_RETURN_IF_ERROR(backend_->Load(weights, residency_, progress));
  EXPERTD_ASSIGN_OR_RETURN(served_.layer_digests,
                           weights.DigestsOf(served_.layers, served_.experts));
  EXPERTD_RETURN_IF_ERROR(model_.check_unchanged());
  served_.digest = CombinedDigest(served_.fingerprint, served_.experts, served_.layer_digests);
  EXPERTD_RETURN_IF_ERROR(WarmUp());
  const Footprint& footprint = backend_->footprint();
  resident_bytes_ = footprint.weights() + footprint.scratch;
  served_.weight_bytes = footprint.weights();
  engine_.Open();
  SetHealth(/*ready=*/true);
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
  SetHealth(/*ready=*/false);
  engine_.Drain();
  const absl::Status end = engine_.Availability();
  return absl::IsInternal(end) ? end : absl::OkStatus();
}

void Server::Close() { ports_->Close(); }

}  // namespace expertd
