#include "server/rpc/health.h"

#include <string>
#include <utility>

#include "net/operation_queue.h"
#include "server/rpc/unary_call.h"

namespace expertd {
namespace {

using Response = HealthService::Response;

Response::ServingStatus StatusOf(const std::string& service, Health health) {
  const bool liveness = service == "liveness";
  if (!liveness && !service.empty() && service != "expertd.v1.Experts") {
    return Response::SERVICE_UNKNOWN;
  }
  return (liveness ? health.alive : health.ready) ? Response::SERVING : Response::NOT_SERVING;
}

}  // namespace

class HealthService::WatchCall final : public ServerCall {
 public:
  WatchCall(Dispatcher& dispatcher, HealthService& service)
      : ServerCall(dispatcher), service_(service) {}

  // Sends the status if it has changed. The service's mutex must be held.
  void Report() {
    service_.mutex_.AssertHeld();
    Response response;
    response.set_status(StatusOf(request_.service(), service_.health_));
    if (closed_ || std::exchange(reported_, response.status()) == response.status()) return;
    writes_.Add([this, response](void* tag) { writer_.Write(Encode(response, {}), tag); }, Hold());
  }

 private:
  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    service_.RequestWatch(&context(), &message_, &writer_, queue, queue, tag);
  }

  void OnArrived() override {
    const absl::Status parsed = Payloads::Decode(message_, request_).status();
    message_.Clear();
    if (!parsed.ok()) return End(ToGrpc(parsed));
    const MutexLock lock(service_.mutex_);
    std::erase_if(service_.watches_, [](const auto& watch) { return watch.expired(); });
    service_.watches_.push_back(std::static_pointer_cast<WatchCall>(shared_from_this()));
    Report();
  }

  void Close() override { End(grpc::Status::OK); }

  void End(const grpc::Status& status) {
    const MutexLock lock(service_.mutex_);
    if (std::exchange(closed_, true)) return;
    writes_.Add([this, status](void* tag) { writer_.Finish(status, tag); }, Hold());
  }

  HealthService& service_;
  grpc::ByteBuffer message_;
  Request request_;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer_{&context()};
  OperationQueue writes_{loop()};
  Response::ServingStatus reported_ ABSL_GUARDED_BY(service_.mutex_) = Response::UNKNOWN;
  bool closed_ ABSL_GUARDED_BY(service_.mutex_) = false;
};

absl::StatusOr<grpc::ByteBuffer> HealthService::ReplyTo(const Request& request) {
  const MutexLock lock(mutex_);
  Response response;
  response.set_status(StatusOf(request.service(), health_.ForNewCallers()));
  if (response.status() != Response::SERVICE_UNKNOWN) return Encode(response, {});
  return absl::NotFoundError(R"(the services are "", expertd.v1.Experts and liveness)");
}

void HealthService::AcceptCalls(Dispatcher& dispatcher) {
  dispatcher.Accept<QueryCall<HealthService, &HealthService::RequestCheck, Request>>(*this);
  dispatcher.Accept<WatchCall>(*this);
}

void HealthService::Set(Health health) {
  const MutexLock lock(mutex_);
  health_ = health;
  for (const auto& entry : watches_) {
    if (const auto watch = entry.lock()) watch->Report();
  }
}

}  // namespace expertd
