#include "server/metrics/exposer.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/status.h"

namespace expertd {
namespace {

// Each may hold a page, which with --expert_metrics has megabytes.
constexpr int kMostConnections = 64;
constexpr std::size_t kMostRequestBytes = 16 << 10;
// For a whole exchange. Prometheus itself gives up after 10 s.
constexpr auto kTimeout = std::chrono::seconds(10);
constexpr int kLookAtTimeoutsMs = 1000;

std::string ReplyTo(const std::string& request, Metrics& metrics) {
  const std::vector<std::string> words =
      absl::StrSplit(request, absl::MaxSplits(absl::ByAnyChar(" ?"), 2));
  const bool found = words.size() > 1 && words[1] == "/metrics";
  const std::string body = found ? metrics.Scrape() : "the metrics are at /metrics\n";
  return absl::StrCat("HTTP/1.1 ", found ? "200 OK" : "404 Not Found",
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
                      "\r\nContent-Length: ", body.size(), "\r\nConnection: close\r\n\r\n",
                      words[0] == "HEAD" ? "" : body);
}

class Exchange {
 public:
  explicit Exchange(FileDescriptor socket) : socket_(std::move(socket)) {}

  pollfd Awaited() const {
    return {.fd = socket_.get(), .events = static_cast<short>(reply_.empty() ? POLLIN : POLLOUT)};
  }

  // For when what it awaits has happened.
  void Advance(Metrics& metrics) {
    const ssize_t moved = reply_.empty() ? Receive(metrics) : Send();
    over_ = over_ || moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR);
  }

  bool IsOver() const { return over_ || Clock::now() > deadline_; }

 private:
  ssize_t Receive(Metrics& metrics) {
    std::array<char, 4096> bytes = {};
    const ssize_t size = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (size <= 0) return size;
    request_.append(bytes.data(), size);
    over_ = request_.size() > kMostRequestBytes;
    if (request_.contains("\n\r\n") || request_.contains("\n\n"))
      reply_ = ReplyTo(request_, metrics);
    return size;
  }

  ssize_t Send() {
    const ssize_t size = send(socket_.get(), &reply_[sent_], reply_.size() - sent_, MSG_NOSIGNAL);
    sent_ += std::max<ssize_t>(size, 0);
    over_ = sent_ == reply_.size();
    return size;
  }

  FileDescriptor socket_;
  Clock::time_point deadline_ = Clock::now() + kTimeout;
  std::string request_;
  std::string reply_;
  std::size_t sent_ = 0;
  bool over_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Exposer>> Exposer::Start(const Address& address, Metrics& metrics) {
  std::unique_ptr<Exposer> exposer(new Exposer(metrics));
  auto listener =
      Listener::Open({.address = address,
                      .most_connections = std::min(kMostConnections, MostConnectionsOfSidePort()),
                      .warn = [](const std::string& text) { spdlog::warn("{}", text); }});
  if (!listener.ok()) return About("metrics", listener.status());
  exposer->listener_ = *std::move(listener);
  exposer->news_ = FileDescriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!exposer->news_) return absl::UnavailableError("metrics: " + ErrnoText());
  exposer->thread_ = std::jthread(&Exposer::Serve, exposer.get());
  exposer->listener_->Start([&self = *exposer](FileDescriptor connection) {
    const MutexLock lock(self.mutex_);
    self.arrived_.push_back(std::move(connection));
    eventfd_write(self.news_.get(), 1);
  });
  return exposer;
}

Exposer::~Exposer() {
  const MutexLock lock(mutex_);
  stopped_ = true;
  eventfd_write(news_.get(), 1);
}

void Exposer::Serve() {
  std::vector<Exchange> exchanges;
  while (true) {
    std::vector<pollfd> events = {{.fd = news_.get(), .events = POLLIN}};
    for (const Exchange& exchange : exchanges) events.push_back(exchange.Awaited());
    poll(events.data(), events.size(), exchanges.empty() ? -1 : kLookAtTimeoutsMs);
    for (std::size_t i = 0; i < exchanges.size(); ++i) {
      if (events[1 + i].revents != 0) exchanges[i].Advance(metrics_);
    }
    std::erase_if(exchanges, std::mem_fn(&Exchange::IsOver));

    const MutexLock lock(mutex_);
    if (stopped_) return;
    eventfd_t count = 0;
    eventfd_read(news_.get(), &count);
    for (FileDescriptor& socket : arrived_) exchanges.emplace_back(std::move(socket));
    arrived_.clear();
  }
}

}  // namespace expertd
