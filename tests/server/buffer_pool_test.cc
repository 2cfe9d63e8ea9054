#include "server/engine/buffer_pool.h"

#include "tests/support/fake_backend.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

std::shared_ptr<BufferPool> NewPool() {
  return std::make_shared<BufferPool>(FakeBackend().AllocateHost(1024).value(), 1024);
}

TEST(BufferPool, RefusesAtOnceWhenFullAndJoinsWhatComesBack) {
  const auto pool = NewPool();
  std::vector<std::shared_ptr<std::byte>> held;
  for (const int bytes : {0, 1, 256, 200}) {
    held.push_back(pool->Take(bytes, /*owner=*/1 + bytes).value());
  }
  EXPECT_EQ(held[3].get() - held[0].get(), 768);
  EXPECT_EQ(pool->bytes_in_use(), 1024);
  EXPECT_THAT(pool->Take(1), FailsWith(absl::StatusCode::kUnavailable, "the queue is full"));

  held[0] = held[2] = nullptr;
  EXPECT_THAT(pool->Take(512), FailsWith(absl::StatusCode::kUnavailable, "the queue is full"));
  held[1] = nullptr;
  EXPECT_THAT(pool->Take(768), IsOk());
  held.clear();
  EXPECT_THAT(pool->Take(1024), IsOk());
  EXPECT_EQ(pool->bytes_in_use(), 0);
}

TEST(BufferPool, OneOwnerCannotTakeItAll) {
  const auto pool = NewPool();
  std::vector<std::shared_ptr<std::byte>> held = {pool->Take(256, 1).value(),
                                                  pool->Take(256, 1).value()};
  EXPECT_THAT(pool->Take(256, 1), FailsWith(absl::StatusCode::kUnavailable, "for this connection"));
  EXPECT_THAT(pool->Take(512, 2), IsOk());
  held.clear();
  EXPECT_THAT(pool->Take(1024, 1), IsOk());
}

TEST(BufferPool, ManyOwnersLeaveRoomForANewOne) {
  constexpr int kBytes = 64 << 10;
  const auto pool =
      std::make_shared<BufferPool>(FakeBackend().AllocateHost(kBytes).value(), kBytes);
  std::vector<absl::StatusOr<std::shared_ptr<std::byte>>> held;
  held.reserve(1000);
  for (int i = 0; i < 1000; ++i) held.push_back(pool->Take(256, /*owner=*/i % 10));
  EXPECT_THAT(pool->Take(kBytes / 8, /*owner=*/10), IsOk());
}

TEST(BufferPool, RoomThatALargeBufferLackedIsKeptForAWhile) {
  const auto pool = NewPool();
  const Clock::time_point start = Clock::now();
  std::vector<std::shared_ptr<std::byte>> held;
  for (const int owner : {1, 2, 3, 4}) held.push_back(pool->Take(256, owner, start).value());
  const auto is_full = FailsWith(absl::StatusCode::kUnavailable, "the queue is full");
  EXPECT_THAT(pool->Take(512, 5, start), is_full);
  held.resize(2);
  EXPECT_THAT(pool->Take(256, 3, start), is_full);
  EXPECT_THAT(pool->Take(512, 5, start), IsOk());
  EXPECT_THAT(pool->Take(256, 3, start + std::chrono::seconds(3)), IsOk());
}

TEST(BufferPool, TellsApartWhatCouldNeverFit) {
  EXPECT_THAT(NewPool()->Take(1025), FailsWith(absl::StatusCode::kResourceExhausted, "holds 1024"));
}

}  // namespace
}  // namespace expertd
