// Sending a call's results from where the device left them.
#pragma once

#include <grpcpp/support/slice.h>

#include <memory>

#include "server/call/admission.h"

namespace expertd {

// One of the call's Rows, with no copy. The slice holds the pooled buffer until gRPC has sent it.
inline grpc::Slice SliceOf(const AdmittedCall& call, const Rows& rows) {
  const auto release = [](void* owner) { delete static_cast<std::shared_ptr<std::byte>*>(owner); };
  return {rows.data, static_cast<std::size_t>(rows.BytesOf(call.request.whole.tokens)), release,
          new std::shared_ptr<std::byte>(call.buffer)};
}

}  // namespace expertd
