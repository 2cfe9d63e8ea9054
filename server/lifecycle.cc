#include "server/lifecycle.h"

#include <malloc.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <future>

#include "base/status.h"
#include "server/stderr_relay.h"

namespace expertd {
namespace {

// Within Kubernetes' usual grace period.
constexpr auto kTimeToStop = std::chrono::seconds(25);

// Every thread blocks these, so that they wait until the main thread asks for them. The last three
// are what other servers take as a request to reload.
sigset_t Signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) sigaddset(&signals, signal);
  return signals;
}

// Takes one signal, if any comes within `timeout`, and says whether it asks the server to stop.
bool IsAskedToStop(const timespec* timeout) {
  const sigset_t signals = Signals();
  const int signal = sigtimedwait(&signals, nullptr, timeout);
  if (signal == SIGINT || signal == SIGTERM) return true;
  if (signal > 0) {
    spdlog::warn("ignored SIG{}: SIGTERM stops the server, and TLS files reload by themselves",
                 sigabbrev_np(signal));
  }
  return false;
}

// Logs nothing before the first matrix is in, so that a refusal is the only line printed.
absl::Status LoadWithProgress(Server& server, const std::string& what) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_logged = start;
  return server.Load([&](std::int64_t done, std::int64_t total) {
    const Clock::time_point now = Clock::now();
    if (done == 1) {
      spdlog::info("loading {}", what);
      if (const auto& health = server.options().health_listen) {
        spdlog::info("health on {}", health->Text());
      }
    }
    if (done == total || now - last_logged > std::chrono::seconds(2)) {
      spdlog::info("loaded {}% in {:.1f} s", 100 * done / total, Seconds(now - start));
      last_logged = now;
    }
    const timespec no_wait = {};
    return IsAskedToStop(&no_wait) ? absl::CancelledError() : absl::OkStatus();
  });
}

[[noreturn]] void Exit(bool ok) {
  FlushStderr();
  std::_Exit(ok ? EXIT_SUCCESS : EXIT_FAILURE);
}

// It ends the process itself: neither a device that hangs nor a caller that reads nothing may keep
// it from exiting in time.
[[noreturn]] void Stop(Server& server) {
  spdlog::info("draining");
  const Clock::time_point deadline = Clock::now() + kTimeToStop;
  auto drained = std::async(std::launch::async, &Server::Drain, &server);
  if (drained.wait_until(deadline) == std::future_status::timeout) {
    spdlog::error("the calls accepted did not end within {} s", kTimeToStop.count());
    Exit(/*ok=*/false);
  }
  const absl::Status status = drained.get();
  if (!status.ok()) spdlog::error("{}", OneLine(status.message()));
  const auto closed = std::async(std::launch::async, &Server::Close, &server);
  closed.wait_until(deadline);
  Exit(status.ok());
}

}  // namespace

absl::Status PrepareProcess() {
  // An arena keeps the most that it ever held. With one for each of gRPC's threads, memory would
  // creep up under load; with just one, the threads would wait for each other.
  mallopt(M_ARENA_MAX, 2);
  setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);  // Or a caller would wait for each kernel.
  const sigset_t signals = Signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  spdlog::set_default_logger(spdlog::stderr_logger_mt("expertd"));
  return RelayStderr();
}

void RequestStop() { kill(getpid(), SIGTERM); }

absl::Status LoadAndServe(Server& server, const std::string& what) {
  const absl::Status loaded = LoadWithProgress(server, what);
  if (!loaded.ok()) return absl::IsCancelled(loaded) ? absl::OkStatus() : loaded;
  const auto& metrics = server.options().metrics_listen;
  if (const auto& local = server.options().local_listen) {
    spdlog::info("callers on this host can use {}", OneLine(local->Text()));
  }
  spdlog::info("ready on {}, with {}", server.options().listen.Text(),
               metrics ? "metrics at http://" + metrics->Text() + "/metrics" : "no metrics port");
  while (!IsAskedToStop(/*timeout=*/nullptr)) {
  }
  Stop(server);
}

}  // namespace expertd
