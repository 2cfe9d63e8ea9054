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

TEST(BufferPool, TellsApartWhatCouldNeverFit) {
  EXPECT_THAT(NewPool()->Take(1025), FailsWith(absl::StatusCode::kResourceExhausted, "holds 1024"));
}

}  // namespace
}  // namespace expertd
