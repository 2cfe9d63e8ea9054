#include "server/rpc/reflection.h"

#include <google/protobuf/descriptor.pb.h>

#include <utility>

#include "base/mutex.h"
#include "net/grpc_status.h"
#include "net/operation_queue.h"
#include "proto/codec.h"

namespace expertd {
namespace {

namespace pb = google::protobuf;
using Question = grpc::reflection::v1alpha::ServerReflectionRequest;
using Answer = grpc::reflection::v1alpha::ServerReflectionResponse;

// Clients ask for a file's imports themselves. No message here has extensions.
Answer ReplyTo(const Question& request, const std::vector<std::string>& services) {
  const pb::DescriptorPool& pool = *pb::DescriptorPool::generated_pool();
  const pb::FileDescriptor* file = nullptr;
  if (request.has_file_by_filename()) file = pool.FindFileByName(request.file_by_filename());
  if (request.has_file_containing_symbol()) {
    file = pool.FindFileContainingSymbol(request.file_containing_symbol());
  }
  Answer response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  if (file != nullptr) {
    pb::FileDescriptorProto text;
    file->CopyTo(&text);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        text.SerializeAsString());
  } else if (request.has_list_services()) {
    for (const std::string& name : services) {
      response.mutable_list_services_response()->add_service()->set_name(name);
    }
  } else if (const std::string& type = request.all_extension_numbers_of_type();
             pool.FindMessageTypeByName(type) != nullptr) {
    response.mutable_all_extension_numbers_response()->set_base_type_name(type);
  } else {
    response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
    response.mutable_error_response()->set_error_message("there is no such file or symbol");
  }
  return response;
}

}  // namespace

// It reads a question only once the last answer has left.
class ReflectionService::StreamCall final : public ServerCall {
 public:
  StreamCall(Dispatcher& dispatcher, ReflectionService& service)
      : ServerCall(dispatcher), service_(service) {}

 private:
  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    service_.RequestServerReflectionInfo(&context(), &stream_, queue, queue, tag);
  }

  void OnArrived() override { Read(); }

  void Close() override { End(absl::UnavailableError("the server is draining")); }

  void Read() {
    const MutexLock lock(mutex_);
    if (!ended_) stream_.Read(&message_, loop().Tag(Holding([this](bool ok) { OnRead(ok); })));
  }

  void OnRead(bool ok) {
    if (!ok) return End(absl::OkStatus());
    Question request;
    const absl::Status parsed = Payloads::Decode(message_, request).status();
    message_.Clear();
    if (!parsed.ok()) return End(parsed);
    const grpc::ByteBuffer reply = Encode(ReplyTo(request, service_.services_), {});
    const MutexLock lock(mutex_);
    if (ended_) return;
    writes_.Add([this, reply](void* tag) { stream_.Write(reply, tag); },
                Holding([this](bool) { Read(); }));
  }

  void End(const absl::Status& status) {
    const MutexLock lock(mutex_);
    if (std::exchange(ended_, true)) return;
    writes_.Add([this, status](void* tag) { stream_.Finish(ToGrpc(status), tag); }, Hold());
  }

  ReflectionService& service_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context()};
  OperationQueue writes_{loop()};
  grpc::ByteBuffer message_;
  Mutex mutex_;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

ReflectionService::ReflectionService(std::vector<std::string> services)
    : services_(std::move(services)) {
  services_.emplace_back(grpc::reflection::v1alpha::ServerReflection::service_full_name());
}

void ReflectionService::AcceptCalls(Dispatcher& dispatcher) {
  dispatcher.Accept<StreamCall>(*this);
}

}  // namespace expertd
