#include "client/local/shared_block.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <map>
#include <utility>

#include "base/status.h"
#include "client/public_status.h"
#include "expertd/shared_buffer.h"
#include "proto/local_protocol.h"

namespace expertd {
namespace {

struct Registry {
  Mutex mutex;
  // By address, descending.
  std::map<const std::byte*, std::weak_ptr<SharedBlock>, std::greater<>> blocks
      ABSL_GUARDED_BY(mutex);
};

Registry& AllBlocks() {
  static Registry& registry = *new Registry();
  return registry;
}

std::shared_ptr<const SharedBlock::Region> RegionOf(FileDescriptor file) {
  if (!file) return nullptr;
  return std::make_shared<const SharedBlock::Region>(SharedBlock::Region{.file = std::move(file)});
}

}  // namespace

std::uint64_t NewRegionNumber() {
  static std::atomic<std::uint64_t> last = local::kBoardRegion;
  return ++last;
}

SharedBlock::SharedBlock(Mapping mapping, FileDescriptor file)
    : mapping_(std::move(mapping)), region_(RegionOf(std::move(file))) {}

absl::StatusOr<std::shared_ptr<SharedBlock>> SharedBlock::Create(std::int64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(FileDescriptor file, CreateSharedMemory(bytes));
  EXPERTD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(file, bytes));
  std::shared_ptr<SharedBlock> block(new SharedBlock(std::move(mapping), std::move(file)));
  Registry& registry = AllBlocks();
  const MutexLock lock(registry.mutex);
  registry.blocks[block->bytes().data()] = block;
  return block;
}

SharedBlock::~SharedBlock() {
  Registry& registry = AllBlocks();
  const MutexLock lock(registry.mutex);
  registry.blocks.erase(bytes().data());
}

std::shared_ptr<SharedBlock> SharedBlock::Holding(std::span<const std::byte> bytes) {
  Registry& registry = AllBlocks();
  MutexLock lock(registry.mutex);
  const auto found = registry.blocks.lower_bound(bytes.data());
  auto block = found == registry.blocks.end() ? nullptr : found->second.lock();
  lock.Unlock();
  if (!block || std::to_address(bytes.end()) > std::to_address(block->bytes().end()))
    return nullptr;
  return block;
}

std::shared_ptr<const SharedBlock::Region> SharedBlock::region() const {
  const MutexLock lock(mutex_);
  return region_;
}

void SharedBlock::Renew() {
  const MutexLock lock(mutex_);
  // With no descriptor to spare, the new pages are private.
  FileDescriptor file = CreateSharedMemory(std::ssize(bytes())).value_or(FileDescriptor());
  absl::StatusOr<Mapping> pages = Mapping::Of(file, std::ssize(bytes()));
  if (pages.ok()) std::ranges::copy(bytes(), pages->bytes().begin());
  if (!pages.ok() || !mapping_.Replace(*std::move(pages)).ok()) {
    WriteAll(STDERR_FILENO,
             "expertd: out of memory for a SharedBuffer that a server may corrupt\n");
    std::abort();
  }
  region_ = RegionOf(std::move(file));
}

Status SharedBuffer::Allocate(std::size_t bytes) {
  block_ = nullptr;
  if (bytes == 0) return {};
  auto block = SharedBlock::Create(static_cast<std::int64_t>(bytes));
  if (block.ok()) block_ = *block;
  return ToPublic(block.status());
}

std::span<std::byte> SharedBuffer::bytes() const {
  return block_ ? block_->bytes() : std::span<std::byte>();
}

}  // namespace expertd
