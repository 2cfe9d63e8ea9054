#include "server/rpc/local/local_port.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <utility>

#include "base/polling.h"
#include "base/status.h"

namespace expertd {
namespace {

// While it polls sessions, the thread makes a system call only this often.
constexpr auto kTimeBetweenEvents = std::chrono::microseconds(20);

}  // namespace

LocalPort::LocalPort(Options options)
    : options_(std::move(options)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {}

absl::StatusOr<std::unique_ptr<LocalPort>> LocalPort::Open(Listener::Options socket,
                                                           Options options) {
  std::unique_ptr<LocalPort> port(new LocalPort(std::move(options)));
  if (!port->epoll_ || !port->stop_) return absl::UnavailableError(ErrnoText());
  EXPERTD_ASSIGN_OR_RETURN(port->listener_, Listener::Open(std::move(socket)));
  port->Watch(port->stop_.get());
  port->thread_ = std::jthread(std::bind_front(&LocalPort::Run, port.get()));
  port->listener_->Start([self = port.get()](FileDescriptor connection) {
    const MutexLock lock(self->mutex_);
    const int descriptor = connection.get();
    self->newcomers_[descriptor] = std::move(connection);
    self->Watch(descriptor);
  });
  return port;
}

LocalPort::~LocalPort() {
  thread_.request_stop();
  eventfd_write(stop_.get(), 1);
}

void LocalPort::Watch(int descriptor) const {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = descriptor}};
  epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event);
}

void LocalPort::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    HandleEvents(polled_until_.empty() ? -1 : 0);
    const Clock::time_point end = Clock::now() + kTimeBetweenEvents;
    while (!polled_until_.empty() && Clock::now() < end) PollSessions();
    if (!polled_until_.empty()) std::this_thread::yield();
  }
  for (const auto& [descriptor, session] : sessions_) session->End();
}

void LocalPort::HandleEvents(int timeout_ms) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int i = 0; i < count; ++i) {
    const int descriptor = events[i].data.fd;
    if (sessions_.contains(descriptor)) {
      OnReadable(descriptor);
    } else if (descriptor != stop_.get()) {
      Sort(descriptor);
    }
  }
}

void LocalPort::Sort(int descriptor) {
  MutexLock lock(mutex_);
  FileDescriptor socket = std::move(newcomers_.extract(descriptor).mapped());
  lock.Unlock();
  char first = 0;
  recv(descriptor, &first, 1, MSG_PEEK);
  if (first == 'P') {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
    return options_.give_to_grpc(std::move(socket));
  }
  sessions_[descriptor] =
      std::make_shared<LocalSession>(std::move(socket), options_.path, options_.memory);
}

void LocalPort::OnReadable(int descriptor) {
  const std::shared_ptr<LocalSession> session = sessions_.at(descriptor);
  if (!session->ReadNotices()) {
    epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
    session->End();
    polled_until_.erase(session);
    sessions_.erase(descriptor);
    return;
  }
  if (options_.polls) {
    session->SetPolling(true);
    polled_until_[session] = Clock::now() + kPollingTime;
  }
  session->Scan();
}

void LocalPort::PollSessions() {
  const Clock::time_point now = Clock::now();
  for (auto next = polled_until_.begin(); next != polled_until_.end();) {
    const auto entry = next++;
    auto& [session, until] = *entry;
    const bool over = now >= until;
    if (over) session->SetPolling(false);
    const bool active = session->Scan();
    if (over) {
      polled_until_.erase(entry);
    } else if (active) {
      until = now + kPollingTime;
    }
  }
}

}  // namespace expertd
