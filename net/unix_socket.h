// Unix stream sockets, which can carry descriptors. Nothing here blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/file_descriptor.h"

namespace expertd {

// Only the socket's owner may connect. It takes the place of a socket that a dead server left.
absl::StatusOr<FileDescriptor> ListenOnPath(const std::string& path);

// None on failure, and errno says why.
FileDescriptor ConnectToPath(const std::string& path);

// Sends a short message, whole or not at all.
bool SendMessage(const FileDescriptor& socket, std::span<const std::byte> message,
                 const FileDescriptor& attached = {});

enum class Received : std::uint8_t { kMessage, kNothingYet, kEnd };

// For messages of one size. Part of one counts as the end.
Received ReceiveMessage(const FileDescriptor& socket, std::span<std::byte> message,
                        FileDescriptor& attached);

}  // namespace expertd
