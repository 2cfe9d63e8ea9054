// The service expertd.v1.Experts.
#pragma once

#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <mutex>

#include "expertd/v1/expertd.grpc.pb.h"
#include "server/engine/buffer_pool.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"

namespace expertd {

// Forward is asynchronous and takes raw bytes. Describe runs on gRPC's own threads.
class ExpertsService final : public v1::Experts::WithRawMethod_Forward<v1::Experts::Service> {
 public:
  // The last three must outlive the service.
  ExpertsService(v1::DescribeResponse model, Engine& engine, BufferPool& pool, Metrics& metrics);

  grpc::Status Describe(grpc::ServerContext* context, const v1::DescribeRequest* request,
                        v1::DescribeResponse* response) override;

  // Has calls to Forward delivered to `queue`.
  void AwaitCalls(grpc::ServerCompletionQueue& queue);

  // Decodes and submits those calls until `queue` is shut down. Give each queue one thread.
  static void Serve(grpc::ServerCompletionQueue& queue);

  // Returns when no reply is still to be sent, or after `timeout`.
  void AwaitIdle(Clock::duration timeout);

 private:
  class Call;

  void CountCall(int change);

  const v1::DescribeResponse model_;
  Engine& engine_;
  BufferPool& pool_;
  Metrics& metrics_;
  std::mutex mutex_;
  std::condition_variable idle_;
  int open_calls_ = 0;
};

}  // namespace expertd
