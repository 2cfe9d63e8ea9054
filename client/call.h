// One ForwardCall in progress: its pieces, their attempts, and its deadline.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "base/mutex.h"
#include "client/pieces.h"
#include "client/servers/directory.h"

namespace expertd {

// Thread-safe. The caller's buffers are touched only until it is done.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // A call of one piece is sent from this thread, unless it is throttled. Others are sent from the
  // loop's.
  static std::shared_ptr<Call> Start(std::shared_ptr<Directory> directory, Pieces pieces);

  Call(std::shared_ptr<Directory> directory, Pieces pieces);

  const std::atomic<bool>& done() const { return done_; }

  // Ends the call with `status`, unless it has ended. It is done as soon as no thread is copying.
  void End(const absl::Status& status);

  // Ends the call if its deadline has passed.
  void CheckDeadline();

  // Handles events for as long as a guest may, until it is done.
  void Poll(EventLoop::Guest& guest);

  // Blocks until it is done.
  absl::Status Wait(ForwardStats* stats);

 private:
  // A piece, and what has happened to it.
  struct Task {
    std::int64_t piece = 0;
    std::optional<int> stripe;
    bool first_attempt = true;
    int pauses_before = 0;  // The call's, when it was last sent.
    int failures = 0;
    const Peer* failed_on = nullptr;
    bool met_other_server = false;  // Than the one described.
    absl::Status device_error;
    std::optional<Clock::time_point> unplaced_since;
  };

  // One request to each shard.
  struct Attempt {
    Task task;
    std::uint64_t id = 0;
    Directory::Servers servers;
    // Set if the first shard routes for all. The others are sent these once it has replied.
    std::optional<Pieces::Inputs> unrouted_inputs;
    std::deque<Peer::Lease> leases;
    std::vector<Reply> replies;
    std::size_t replies_due = 0;
    std::atomic<bool> holds_stripe = false;  // A first attempt does, until it is sent or fails.
  };

  class BufferAccess;

  void Proceed(const std::optional<Throttle::Flight>& flight);
  void StartPieces();
  void FreeStripe(Attempt& attempt);
  absl::StatusOr<Directory::Servers> ChooseServers(const Task& task);
  void Try(Task task);
  void Send(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
            const Pieces::Inputs& inputs);
  void SendLocally(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
                   v1::ForwardRequest header, const Pieces::Inputs& inputs);
  void SendWithRoutes(const std::shared_ptr<Attempt>& attempt, const Pieces::Inputs& unrouted);
  void OnReply(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
               absl::StatusOr<Reply> reply);
  void Deliver(const Attempt& attempt);
  void OnUnplaced(Task task, const absl::Status& status);
  void OnFailed(Task task, const absl::Status& status);
  void Retry(Task task, const absl::Status& cause);
  // A busy server has refused a piece. The whole call pauses, or ends if it lacks the time to.
  void OnRefused(Task task, const absl::Status& cause, Clock::duration pushback);
  bool HasOtherServers(const Task& task);
  void Resume();
  CallLimit::End EndForThrottle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes the call done, if it has ended and no thread is using its buffers.
  void ConcludeIfIdle();

  const std::shared_ptr<Directory> directory_;
  const Pieces pieces_;
  Throttle& throttle_;  // The directory's.
  const std::uint64_t id_;
  const Clock::time_point start_ = Clock::now();
  const Clock::time_point deadline_;
  std::atomic<bool> done_ = false;

  Mutex mutex_;
  std::condition_variable concluded_;
  EventLoop::Demand demand_ ABSL_GUARDED_BY(mutex_);
  std::optional<Throttle::Flight> flight_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
  int accesses_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t pieces_started_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t pieces_done_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<int> free_stripes_ ABSL_GUARDED_BY(mutex_);
  Directory::Servers last_servers_ ABSL_GUARDED_BY(mutex_);  // Of the last piece.
  std::set<std::shared_ptr<Attempt>> attempts_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LocalLink> only_link_ ABSL_GUARDED_BY(mutex_);  // If it is one local request.
  // The output's block, if servers write there, and how many of them may yet do so.
  std::shared_ptr<SharedBlock> written_block_ ABSL_GUARDED_BY(mutex_);
  int writers_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Task> refused_ ABSL_GUARDED_BY(mutex_);  // The call is paused while there are any.
  int pauses_ ABSL_GUARDED_BY(mutex_) = 0;
  int pauses_since_answer_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_failure_ ABSL_GUARDED_BY(mutex_);
  ForwardStats stats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
