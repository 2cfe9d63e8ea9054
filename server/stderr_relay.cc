#include "server/stderr_relay.h"

#include <fcntl.h>
#include <poll.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <map>
#include <ranges>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/file_descriptor.h"
#include "base/mutex.h"

#if __has_feature(address_sanitizer)
#include <sanitizer/common_interface_defs.h>
#endif

namespace expertd {
namespace {

// The limits of each interval. Lines are of one kind if they begin with the same letters, so that
// one flood does not hide the other lines.
constexpr auto kInterval = std::chrono::seconds(5);
constexpr int kMostLines = 200;
constexpr int kMostLinesOfAKind = 10;
constexpr int kLettersOfAKind = 40;

constexpr std::size_t kLongestLine = 16 << 10;
constexpr std::size_t kMostUnwrittenBytes = 1 << 20;
constexpr int kLookEveryMs = 1000;
constexpr int kLongestFlushMs = 1000;

// On a line of its own in the pipe, this asks for everything before it to be written.
constexpr std::string_view kFlushMark("\n\0\n", 3);
std::atomic<int> flushes_asked = 0;
std::atomic<int> flushes_done = 0;
std::atomic<bool> relaying = false;

// One thread empties the pipe, and never waits for the other, which writes the log.
class Relay {
 public:
  Relay(FileDescriptor pipe, FileDescriptor log) : pipe_(std::move(pipe)), log_(std::move(log)) {}

  void KeepReading() {
    std::string line;
    std::array<char, 1 << 16> buffer = {};
    while (true) {
      if (Clock::now() >= interval_end_) {
        ReportLeftOut();
        lines_ = 0;
        lines_of_kind_.clear();
        interval_end_ = Clock::now() + kInterval;
      }
      pollfd readable = {.fd = pipe_.get(), .events = POLLIN};
      poll(&readable, 1, kLookEveryMs);
      const ssize_t size = read(pipe_.get(), buffer.data(), buffer.size());
      if (size == 0) return;
      for (const char byte : std::string_view(buffer.data(), std::max<ssize_t>(size, 0))) {
        if (byte == '\n') {
          Take(std::exchange(line, {}));
        } else if (line.size() < kLongestLine) {
          line += byte;
        }
      }
    }
  }

  void KeepWriting() {
    while (true) {
      MutexLock lock(mutex_);
      while (unwritten_.empty() && flushes_due_ == 0) lock.Wait(work_);
      const std::string text = std::exchange(unwritten_, {});
      const int flushes = std::exchange(flushes_due_, 0);
      lock.Unlock();
      for (std::string_view rest = text; !rest.empty();) {
        pollfd writable = {.fd = log_.get(), .events = POLLOUT};  // It may be non-blocking.
        poll(&writable, 1, -1);
        const ssize_t written = write(log_.get(), rest.data(), rest.size());
        if (written < 0 && errno != EAGAIN && errno != EINTR) break;
        if (written > 0) rest.remove_prefix(written);
      }
      flushes_done += flushes;
    }
  }

 private:
  void Take(std::string line) {
    if (line.empty()) return;
    if (line == kFlushMark.substr(1, 1)) {
      ReportLeftOut();
      const MutexLock lock(mutex_);
      ++flushes_due_;
      return work_.notify_one();
    }
    const auto kind = line | std::views::filter(absl::ascii_isalpha) |
                      std::views::take(kLettersOfAKind) | std::ranges::to<std::string>();
    if (lines_ < kMostLines && ++lines_of_kind_[kind] <= kMostLinesOfAKind) {
      ++lines_;
      if (Queue(line)) return;
    }
    ++left_out_;
    last_left_out_ = std::move(line);
  }

  void ReportLeftOut() {
    if (left_out_ == 0) return;
    if (Queue(absl::StrCat("left out ", left_out_, " lines; the last: ", last_left_out_))) {
      left_out_ = 0;
    }
  }

  bool Queue(const std::string& line) {
    const MutexLock lock(mutex_);
    if (unwritten_.size() > kMostUnwrittenBytes) return false;
    unwritten_ += line + "\n";
    work_.notify_one();
    return true;
  }

  const FileDescriptor pipe_;
  const FileDescriptor log_;

  // The reading thread's.
  Clock::time_point interval_end_;
  int lines_ = 0;
  std::map<std::string, int> lines_of_kind_;
  std::int64_t left_out_ = 0;
  std::string last_left_out_;

  Mutex mutex_;
  std::condition_variable work_;
  std::string unwritten_ ABSL_GUARDED_BY(mutex_);
  int flushes_due_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

absl::Status RelayStderr() {
  // With stderr closed, the next file to be opened would take its number.
  while (fcntl(STDERR_FILENO, F_GETFD) < 0 && open("/dev/null", O_RDWR) >= 0) {
  }
  FileDescriptor log(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  std::array<int, 2> ends = {};
  if (!log || pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) != 0) {
    return absl::InternalError("cannot set up the log: " + ErrnoText());
  }
#if __has_feature(address_sanitizer)
  __sanitizer_set_report_fd(reinterpret_cast<void*>(log.get()));  // It exits without a flush.
#endif
  const FileDescriptor write_end(ends[1]);
  fcntl(write_end.get(), F_SETPIPE_SZ, kMostUnwrittenBytes);
  dup2(write_end.get(), STDERR_FILENO);
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));  // The log's reader may go away.

  static Relay& relay = *new Relay(FileDescriptor(ends[0]), std::move(log));
  std::thread(&Relay::KeepReading, &relay).detach();
  std::thread(&Relay::KeepWriting, &relay).detach();
  relaying = true;

  static_cast<void>(std::atexit(FlushStderr));
  struct sigaction on_abort = {};
  on_abort.sa_flags = SA_RESETHAND;
  on_abort.sa_handler = [](int signal) {
    FlushStderr();
    static_cast<void>(std::raise(signal));
  };
  sigaction(SIGABRT, &on_abort, nullptr);
  return absl::OkStatus();
}

void FlushStderr() {
  if (!relaying) return;
  const int flush = ++flushes_asked;
  bool marked = false;
  for (int ms = 0; ms < kLongestFlushMs && flushes_done < flush; ++ms) {
    marked = marked || WriteAll(STDERR_FILENO, kFlushMark);
    poll(nullptr, 0, 1);
  }
}

}  // namespace expertd
