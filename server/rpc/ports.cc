#include "server/rpc/ports.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

// Inspections for which the main port's threads have run nothing: 5 s and a minute.
constexpr int kUnansweredWhenUnready = 20;
constexpr int kUnansweredWhenDead = 240;

void LogChange(bool before, bool now, const char* fault) {
  if (now && !before) spdlog::error("not serving: {}", fault);
  if (before && !now) spdlog::info("no longer the case: {}", fault);
}

}  // namespace

absl::Status Ports::Open(Address& address, const RpcServer::Options& options) {
  EXPERTD_ASSIGN_OR_RETURN(auto port, RpcServer::Start(address, options));
  address.port = port->port();
  const MutexLock lock(mutex_);
  if (options.path != nullptr) tls_expiry_ = port->tls_expiry();
  (options.path != nullptr ? main_port_ : side_ports_.emplace_back()) = std::move(port);
  return absl::OkStatus();
}

void Ports::SetEngineHealth(Health health) {
  const MutexLock lock(mutex_);
  // A lost device stays lost, in whichever order two threads get here.
  if (engine_.alive) engine_ = health;
  Report();
}

bool Ports::serving() const {
  const MutexLock lock(mutex_);
  return Combined().ForNewCallers().ready;
}

std::optional<TlsExpiry> Ports::tls_expiry() const {
  const MutexLock lock(mutex_);
  return tls_expiry_;
}

void Ports::Close() {
  MutexLock lock(mutex_);
  std::unique_ptr<RpcServer> main_port = std::move(main_port_);
  const auto side_ports = std::exchange(side_ports_, {});
  lock.Unlock();
  main_port.reset();
}

void Ports::Inspect() {
  const MutexLock lock(mutex_);
  if (!main_port_) return;
  const bool full = !main_port_->accepting();
  LogChange(std::exchange(full_, full), full, "there is no room for another connection");
  tls_expiry_ = main_port_->tls_expiry();
  const bool expired = tls_expiry_ && tls_expiry_->HasPassed();
  LogChange(std::exchange(expired_, expired), expired, "a TLS certificate has expired");
  const bool was_stuck = unanswered_ >= kUnansweredWhenUnready;
  unanswered_ = main_port_->Ping() ? 0 : std::min(unanswered_ + 1, kUnansweredWhenDead);
  LogChange(was_stuck, unanswered_ >= kUnansweredWhenUnready, "the gRPC threads are stuck");
  Report();
}

Health Ports::Combined() const {
  return {.ready = engine_.ready && !expired_ && unanswered_ < kUnansweredWhenUnready,
          .alive = engine_.alive && unanswered_ < kUnansweredWhenDead,
          .full = full_};
}

void Ports::Report() {
  const Health health = Combined();
  if (main_port_) main_port_->SetHealth(health);
  for (const auto& port : side_ports_) port->SetHealth(health.ForNewCallers());
}

}  // namespace expertd
