#include <google/protobuf/stubs/logging.h>
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <string>
#include <thread>

#include "expertd/v1/expertd.grpc.pb.h"
#include "tests/client/local_server.h"
#include "tests/support/fake_backend.h"

namespace expertd {
namespace {

std::atomic<bool> stuck = false;

// protobuf logs a string that is not UTF-8 on the thread that parses it.
void StickWhileParsing(google::protobuf::LogLevel /*level*/, const char* /*file*/, int /*line*/,
                       const std::string& message) {
  if (message.contains("parsing")) stuck.wait(true);
}

TEST(Ports, AServerIsNotReadyWhileItsThreadsAreStuck) {
  Server::Options options = LocalOptions();
  options.rpc_threads = 1;
  const auto server = ServeLocally(std::make_unique<FakeBackend>(), options);
  EXPECT_EQ(MetricOf(*server, "expertd_ready"), 1);

  stuck = true;
  auto* const usual = google::protobuf::SetLogHandler(StickWhileParsing);
  std::thread caller([&] {
    const auto channel =
        grpc::CreateChannel(server->options().listen.Text(), grpc::InsecureChannelCredentials());
    grpc::ClientContext context;
    v1::ForwardRequest request;
    request.set_fingerprint("\xff");
    v1::ForwardResponse response;
    EXPECT_FALSE(v1::Experts::NewStub(channel)->Forward(&context, request, &response).ok());
  });
  EXPECT_TRUE(Reaches(*server, "expertd_ready", 0));
  stuck = false;
  stuck.notify_all();
  caller.join();
  google::protobuf::SetLogHandler(usual);
  EXPECT_TRUE(Reaches(*server, "expertd_ready", 1));
}

}  // namespace
}  // namespace expertd
