#include "net/unix_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <limits>

namespace expertd {
namespace {

// A new socket, once `attach` has bound or connected it.
FileDescriptor OpenAt(const std::string& path, int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    return {};
  }
  path.copy(address.sun_path, path.size());
  FileDescriptor opened(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened || attach(opened.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    return {};
  }
  return opened;
}

// A message's bytes, and room for a descriptor.
struct Envelope {
  Envelope(const void* bytes, std::size_t size) : data{const_cast<void*>(bytes), size} {}
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  // With no padding, in which the kernel would put a second descriptor.
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

absl::StatusOr<FileDescriptor> ListenOnPath(const std::string& path) {
  std::error_code error;
  if (std::filesystem::is_socket(std::filesystem::symlink_status(path, error)) &&
      !ConnectToPath(path) && errno == ECONNREFUSED) {
    std::filesystem::remove(path, error);
  }
  FileDescriptor socket = OpenAt(path, bind);
  // Nobody can connect before it listens.
  if (!socket || chmod(path.c_str(), S_IRUSR | S_IWUSR) != 0 ||
      listen(socket.get(), std::numeric_limits<int>::max()) != 0) {
    return absl::UnavailableError(errno == EADDRINUSE ? "a file or a live server has that path"
                                                      : ErrnoText());
  }
  return socket;
}

FileDescriptor ConnectToPath(const std::string& path) { return OpenAt(path, connect); }

bool SendMessage(const FileDescriptor& socket, std::span<const std::byte> message,
                 const FileDescriptor& attached) {
  Envelope envelope(message.data(), message.size());
  cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = envelope.header.msg_controllen;
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = attached.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  if (!attached) envelope.header.msg_controllen = 0;
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) == std::ssize(message);
}

Received ReceiveMessage(const FileDescriptor& socket, std::span<std::byte> message,
                        FileDescriptor& attached) {
  Envelope envelope(message.data(), message.size());
  const ssize_t size = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (size < 0) return errno == EAGAIN || errno == EINTR ? Received::kNothingYet : Received::kEnd;
  int number = -1;
  cmsghdr* const rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof number)) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  attached = FileDescriptor(number);
  return size == std::ssize(message) ? Received::kMessage : Received::kEnd;
}

}  // namespace expertd
