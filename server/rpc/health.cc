#include "server/rpc/health.h"

#include <string>
#include <utility>

#include "net/operation_queue.h"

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

// The service's mutex guards its state.
class HealthService::WatchCall final : public ServerCall {
 public:
  WatchCall(Dispatcher& dispatcher, HealthService& service)
      : ServerCall(dispatcher), service_(service) {}

  void Report() {
    Response response;
    response.set_status(StatusOf(request_.service(), service_.health_));
    if (closed_ || std::exchange(reported_, response.status()) == response.status()) return;
    writes_.Add([this, response](void* tag) { writer_.Write(response, tag); }, Hold());
  }

 private:
  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    service_.RequestWatch(&context(), &request_, &writer_, queue, queue, tag);
  }

  void OnArrived() override {
    const std::lock_guard lock(service_.mutex_);
    std::erase_if(service_.watches_, [](const auto& watch) { return watch.expired(); });
    service_.watches_.push_back(std::static_pointer_cast<WatchCall>(shared_from_this()));
    Report();
  }

  void Close() override {
    const std::lock_guard lock(service_.mutex_);
    if (std::exchange(closed_, true)) return;
    writes_.Add([this](void* tag) { writer_.Finish(grpc::Status::OK, tag); }, Hold());
  }

  HealthService& service_;
  Request request_;
  grpc::ServerAsyncWriter<Response> writer_{&context()};
  OperationQueue writes_{loop()};
  Response::ServingStatus reported_ = Response::UNKNOWN;
  bool closed_ = false;
};

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const Request* request,
                                  Response* response) {
  const std::lock_guard lock(mutex_);
  response->set_status(StatusOf(request->service(), health_));
  if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::StatusCode::NOT_FOUND, R"(the services are "", expertd.v1.Experts and liveness)"};
}

void HealthService::AcceptCalls(Dispatcher& dispatcher) { dispatcher.Accept<WatchCall>(*this); }

void HealthService::Set(Health health) {
  const std::lock_guard lock(mutex_);
  health_ = health;
  for (const auto& entry : watches_) {
    if (const auto watch = entry.lock()) watch->Report();
  }
}

}  // namespace expertd
