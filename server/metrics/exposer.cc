#include "server/metrics/exposer.h"

#include <civetweb.h>

#include <array>

#include "base/status.h"

namespace expertd {
namespace {

int AnswerScrape(mg_connection* connection, void* metrics) {
  const std::string text = static_cast<Metrics*>(metrics)->Scrape();
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8", std::ssize(text));
  mg_write(connection, text.data(), text.size());
  return 200;
}

}  // namespace

Exposer::Exposer(mg_context* context) : context_(context, mg_stop) {}

absl::StatusOr<Exposer> Exposer::Start(const std::string& address, Metrics& metrics) {
  std::array<const char*, 7> options = {"listening_ports",    address.c_str(), "num_threads", "4",
                                        "request_timeout_ms", "5000",          nullptr};
  mg_context* context = mg_start(nullptr, nullptr, options.data());
  if (context == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address,
                     ": the port is in use, or the address is not an IPv4 one of this machine's"));
  }
  mg_set_request_handler(context, "/metrics$", AnswerScrape, &metrics);
  return Exposer(context);
}

int Exposer::port() const {
  mg_server_port listening = {};
  mg_get_server_ports(context_.get(), 1, &listening);
  return listening.port;
}

}  // namespace expertd
