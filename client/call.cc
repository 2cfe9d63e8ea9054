#include "client/call.h"

#include <algorithm>
#include <functional>
#include <random>
#include <utility>

#include "base/pushback.h"
#include "base/status.h"

namespace expertd {
namespace {

// A call that no server can take stops waiting for one this long before its deadline.
constexpr auto kTimeToReportRefusal = 8 * kLongestBackoff;

std::uint64_t NewCallId() {
  thread_local std::mt19937_64 random(std::uint64_t{std::random_device()()} << 32 |
                                      std::random_device()());
  return random() | 1;  // 0 means none.
}

std::uint64_t NewRequestId() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

double SecondsAtServer(const Reply& reply) {
  return reply.header.queue_seconds() + reply.header.compute_seconds();
}

// Unlike devices can break a near tie differently, and the sum would have an expert too many or too
// few. Like ones choose alike, so they may all route at once.
bool MustRouteOnce(const ForwardCall& call, const Directory::Servers& servers) {
  const auto is_unlike_the_first = [&](const Directory::Server& server) {
    return server.description->numerics() != servers.front().description->numerics();
  };
  return !call.topk_ids && std::ranges::any_of(servers, is_unlike_the_first);
}

}  // namespace

// While one of these lives, the call is not done, so the caller's buffers may be read and written.
// One made after the call has ended is false, and gives no such right.
class Call::BufferAccess {
 public:
  explicit BufferAccess(Call& call) : call_(call) {
    const MutexLock lock(call_.mutex_);
    granted_ = !call_.end_.has_value();
    if (granted_) ++call_.accesses_;
  }

  ~BufferAccess() {
    if (!granted_) return;
    MutexLock lock(call_.mutex_);
    const bool last = --call_.accesses_ == 0 && call_.end_.has_value();
    lock.Unlock();
    if (last) call_.ConcludeIfIdle();
  }

  BufferAccess(const BufferAccess&) = delete;
  BufferAccess& operator=(const BufferAccess&) = delete;

  explicit operator bool() const { return granted_; }

 private:
  Call& call_;
  bool granted_;
};

Call::Call(std::shared_ptr<Directory> directory, Pieces pieces)
    : directory_(std::move(directory)),
      pieces_(std::move(pieces)),
      throttle_(directory_->ThrottleFor(pieces_.tokens())),
      id_(NewCallId()),
      deadline_(After(start_, directory_->options().timeout)),
      demand_(
          ClientLoop().Need(static_cast<int>(std::min<std::int64_t>(pieces_.count(), kStripes)))) {
  if (pieces_.count() == 1) return;
  for (int stripe = kStripes - 1; stripe >= 0; --stripe) free_stripes_.push_back(stripe);
}

std::shared_ptr<Call> Call::Start(std::shared_ptr<Directory> directory, Pieces pieces) {
  auto call = std::make_shared<Call>(std::move(directory), std::move(pieces));
  if (const auto flight = call->throttle_.TryStart(call->deadline_)) {
    call->Proceed(flight);
  } else {
    call->throttle_.Enqueue(call->deadline_, std::bind_front(&Call::Proceed, call));
  }
  return call;
}

void Call::Proceed(const std::optional<Throttle::Flight>& flight) {
  if (!flight) {
    return End(absl::DeadlineExceededError(
        absl::StrCat("the servers are overloaded: the call was not sent, since it would have no "
                     "answer within ",
                     directory_->options().timeout.count(), " ms")));
  }
  MutexLock lock(mutex_);
  if (end_.has_value()) {
    lock.Unlock();
    return throttle_.Finish(*flight, CallLimit::End::kOther);
  }
  flight_ = flight;
  lock.Unlock();
  if (pieces_.count() == 1) return Try({});
  StartPieces();
}

// A piece is copied only when a connection is free to take it.
void Call::StartPieces() {
  MutexLock lock(mutex_);
  while (!end_.has_value() && refused_.empty() && !free_stripes_.empty() &&
         pieces_started_ <
             std::min(pieces_.count(), pieces_done_ + directory_->window().pieces())) {
    const Task task = {.piece = pieces_started_++, .stripe = free_stripes_.back()};
    free_stripes_.pop_back();
    lock.Unlock();
    ClientLoop().Post([self = shared_from_this(), task] { self->Try(task); });
    lock.Lock();
  }
}

void Call::FreeStripe(Attempt& attempt) {
  if (!attempt.task.stripe || !attempt.holds_stripe.exchange(false)) return;
  {
    const MutexLock lock(mutex_);
    free_stripes_.push_back(*attempt.task.stripe);
  }
  StartPieces();
}

// A call's pieces keep to one replica, where they share a pass over the weights.
absl::StatusOr<Directory::Servers> Call::ChooseServers(const Task& task) {
  const ForwardCall& call = pieces_.call();
  const MutexLock lock(mutex_);
  auto servers = directory_->Choose(call.layer, call.allow_partial, last_servers_, task.failed_on);
  if (servers.ok() && task.stripe) last_servers_ = *servers;
  return servers;
}

void Call::Try(Task task) {
  CheckDeadline();
  const BufferAccess access(*this);
  if (!access) return;
  auto servers = ChooseServers(task);
  if (!servers.ok()) return OnUnplaced(std::move(task), servers.status());
  task.unplaced_since.reset();

  const std::size_t shards = servers->size();
  const auto attempt = std::make_shared<Attempt>();
  attempt->task = std::move(task);
  attempt->id = NewRequestId();
  attempt->holds_stripe = attempt->task.first_attempt;
  attempt->servers = *std::move(servers);
  attempt->replies.resize(shards);
  attempt->replies_due = shards;
  Pieces::Inputs inputs = pieces_.InputsOf(attempt->task.piece);
  const bool route_once = MustRouteOnce(pieces_.call(), attempt->servers);
  const bool routes_travel = route_once || pieces_.call().routes_used;
  const LocalRequest::Outputs outputs =
      pieces_.OutputsOf(attempt->task.piece, shards > 1,
                        routes_travel ? attempt->servers.front().description->max_top_k() : 0);
  for (const Directory::Server& server : attempt->servers) {
    attempt->leases.emplace_back(server.peer, attempt->task.stripe, inputs, outputs);
  }
  if (route_once || std::ranges::any_of(attempt->leases, &Peer::Lease::stream)) {
    inputs = Pieces::CopyOf(std::move(inputs));
  }
  if (route_once) attempt->unrouted_inputs = inputs;
  {
    const MutexLock lock(mutex_);
    attempt->task.pauses_before = pauses_;
    attempts_.insert(attempt);
  }
  const std::size_t sent_now = route_once ? 1 : shards;
  for (std::size_t shard = 0; shard < sent_now; ++shard) Send(attempt, shard, inputs);
}

void Call::Send(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
                const Pieces::Inputs& inputs) {
  const bool routes_wanted = pieces_.call().routes_used || attempt->unrouted_inputs;
  v1::ForwardRequest header =
      pieces_.HeaderOf({.id = attempt->id,
                        .call_id = id_,
                        .server = *attempt->servers[shard].description,
                        .timeout_seconds = std::max(Seconds(deadline_ - Clock::now()), 1e-9),
                        .to_be_summed = attempt->servers.size() > 1,
                        .return_routing = shard == 0 && routes_wanted});
  Stream* const stream = attempt->leases[shard].stream();
  if (stream == nullptr) return SendLocally(attempt, shard, std::move(header), inputs);
  std::function<void()> on_sent = [] {};
  if (shard == 0 && attempt->task.stripe) {
    on_sent = [self = shared_from_this(), weak = std::weak_ptr(attempt)] {
      if (const auto sent = weak.lock()) self->FreeStripe(*sent);
    };
  }
  stream->Send(attempt->id, Encode(header, inputs), std::move(on_sent),
               std::bind_front(&Call::OnReply, shared_from_this(), attempt, shard));
}

void Call::SendLocally(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
                       v1::ForwardRequest header, const Pieces::Inputs& inputs) {
  LocalRequest& request = *attempt->leases[shard].local();
  const auto on_reply = [this, self = shared_from_this(), attempt, shard,
                         &request](absl::StatusOr<Reply> reply) {
    if (request.written_block() && request.server_is_done()) {
      const MutexLock lock(mutex_);
      --writers_;
    }
    // The loop's threads copy pieces out side by side.
    if (!attempt->task.stripe || request.written_block())
      return OnReply(attempt, shard, std::move(reply));
    ClientLoop().Post(std::bind_front(&Call::OnReply, self, attempt, shard, std::move(reply)));
  };
  request.Send(std::move(header), inputs, on_reply);
  {
    const MutexLock lock(mutex_);
    if (pieces_.count() == 1 && attempt->servers.size() == 1) only_link_ = request.link();
    if (request.written_block()) {
      written_block_ = request.written_block();
      ++writers_;
    }
  }
  if (shard == 0) FreeStripe(*attempt);
}

void Call::SendWithRoutes(const std::shared_ptr<Attempt>& attempt, const Pieces::Inputs& unrouted) {
  const auto inputs = Pieces::WithRoutesOf(attempt->replies.front(), unrouted);
  if (!inputs.ok()) return End(inputs.status());
  for (std::size_t shard = 1; shard < attempt->servers.size(); ++shard) {
    Send(attempt, shard, *inputs);
  }
}

void Call::OnReply(const std::shared_ptr<Attempt>& attempt, std::size_t shard,
                   absl::StatusOr<Reply> reply) {
  const absl::Status status = reply.status();
  if (reply.ok()) attempt->leases[shard].RecordReply(SecondsAtServer(*reply));
  MutexLock lock(mutex_);
  if (!attempts_.contains(attempt)) return;
  if (reply.ok()) attempt->replies[shard] = *std::move(reply);
  const bool over = !status.ok() || --attempt->replies_due == 0;
  if (over) attempts_.erase(attempt);
  lock.Unlock();
  if (!over) {
    const std::optional<Pieces::Inputs>& unrouted = attempt->unrouted_inputs;
    if (shard == 0 && unrouted) SendWithRoutes(attempt, *unrouted);
    return;
  }
  if (status.ok()) {
    FreeStripe(*attempt);
    return Deliver(*attempt);
  }
  if (absl::IsFailedPrecondition(status)) attempt->leases[shard].peer().Forget();
  for (const Peer::Lease& lease : attempt->leases) lease.Cancel(attempt->id);
  Task task = attempt->task;
  task.first_attempt = false;
  task.failed_on = &attempt->leases[shard].peer();
  OnFailed(std::move(task), status);
  FreeStripe(*attempt);  // gRPC can hold on to a write that a silent connection will never take.
}

void Call::Deliver(const Attempt& attempt) {
  CheckDeadline();
  const BufferAccess access(*this);
  if (!access) return;
  const absl::Status status = pieces_.DecodeReplies(attempt.task.piece, attempt.replies);
  if (!status.ok()) return End(status);
  const v1::ForwardResponse& slowest =
      std::ranges::max_element(attempt.replies, {}, SecondsAtServer)->header;
  directory_->retry_budget().RecordAnswer();
  if (attempt.task.stripe) directory_->window().RecordBatch(slowest.compute_seconds());
  {
    const MutexLock lock(mutex_);
    pauses_since_answer_ = 0;
    stats_.queue_seconds = slowest.queue_seconds();
    stats_.compute_seconds = slowest.compute_seconds();
    stats_.batch_tokens = std::max(stats_.batch_tokens, slowest.batch_tokens());
    if (++pieces_done_ == pieces_.count() && !end_.has_value()) end_ = absl::OkStatus();
  }
  StartPieces();
}

void Call::OnUnplaced(Task task, const absl::Status& status) {
  if (!task.unplaced_since) task.unplaced_since = Clock::now();
  Clock::time_point end = After(*task.unplaced_since, directory_->options().connect_timeout);
  // A layer that nobody holds must not pass for a timeout.
  if (!absl::IsUnavailable(status)) end = std::min(end, deadline_ - kTimeToReportRefusal);
  if (directory_->IsPassing(status) && Clock::now() < end) {
    return Retry(std::move(task), status);
  }
  End(task.device_error.ok() ? status : task.device_error);
}

void Call::OnFailed(Task task, const absl::Status& status) {
  const absl::Status cause = About(task.failed_on->address().Text(), status);
  if (const auto pushback = PushbackOf(status)) return OnRefused(std::move(task), cause, *pushback);
  const bool device_error = absl::IsInternal(status);
  // The server is not the one described. After a restart, a new description puts that right.
  const bool other_server = absl::IsFailedPrecondition(status);
  if (!device_error && !other_server && !absl::IsUnavailable(status)) {
    return End(pieces_.Locate(task.piece, status));
  }
  // A request that two devices have failed on may be what breaks them.
  const bool second_time =
      (device_error && !task.device_error.ok()) || (other_server && task.met_other_server);
  if (!directory_->options().retry || second_time) return End(cause);
  if (other_server) task.met_other_server = true;
  if (device_error) task.device_error = cause;
  {
    const MutexLock lock(mutex_);
    ++stats_.retries;
  }
  Retry(std::move(task), cause);
}

void Call::Retry(Task task, const absl::Status& cause) {
  {
    const MutexLock lock(mutex_);
    last_failure_ = cause;
  }
  const Clock::duration delay = Backoff(task.failures++);
  ClientLoop().Post([self = shared_from_this(), task = std::move(task)] { self->Try(task); },
                    delay);
}

void Call::OnRefused(Task task, const absl::Status& cause, Clock::duration pushback) {
  MutexLock lock(mutex_);
  if (refused_.empty() && task.pauses_before < pauses_) {  // That pause was for this piece too.
    ++stats_.retries;
    lock.Unlock();
    return Try(std::move(task));
  }
  last_failure_ = cause;
  refused_.push_back(task);
  if (refused_.size() > 1) return;
  const int earlier_pauses = pauses_since_answer_++;
  lock.Unlock();
  if (!directory_->options().retry) return End(cause);
  Clock::duration delay = directory_->retry_budget().BackoffAfter(earlier_pauses);
  if (earlier_pauses > 0 || !HasOtherServers(task)) delay += pushback;
  // The call would meet as long a queue again.
  if (2 * delay > deadline_ - Clock::now()) {
    return End(absl::DeadlineExceededError(absl::StrCat("no answer would come within ",
                                                        directory_->options().timeout.count(),
                                                        " ms: ", cause.message())));
  }
  ClientLoop().Post([self = shared_from_this()] { self->Resume(); }, delay);
}

bool Call::HasOtherServers(const Task& task) {
  const auto servers = ChooseServers(task);
  return servers.ok() && std::ranges::none_of(*servers, [&](const Directory::Server& server) {
           return server.peer.get() == task.failed_on;
         });
}

void Call::Resume() {
  MutexLock lock(mutex_);
  std::vector<Task> tasks = std::exchange(refused_, {});
  ++pauses_;
  stats_.retries += static_cast<int>(tasks.size());
  lock.Unlock();
  for (Task& task : tasks) Try(std::move(task));
  StartPieces();
}

void Call::End(const absl::Status& status) {
  MutexLock lock(mutex_);
  if (end_.has_value()) return;
  end_ = status;
  lock.Unlock();
  ConcludeIfIdle();
}

void Call::CheckDeadline() {
  if (Clock::now() < deadline_) return;
  MutexLock lock(mutex_);
  const absl::Status expired = absl::DeadlineExceededError(
      absl::StrCat("no answer within ", directory_->options().timeout.count(), " ms",
                   last_failure_.ok() ? "" : "; the last failure: ", last_failure_.message()));
  lock.Unlock();
  End(expired);
}

CallLimit::End Call::EndForThrottle() const {
  const absl::Status end = end_.value_or(absl::OkStatus());
  if (end.ok()) return CallLimit::End::kAnswered;
  if (!refused_.empty()) return CallLimit::End::kRefused;
  if (!absl::IsDeadlineExceeded(end)) return CallLimit::End::kOther;
  if (Clock::now() < deadline_) return CallLimit::End::kRefused;  // A server saw it coming.
  // A call that waited in vain for a server says nothing of the load.
  return attempts_.empty() && !last_failure_.ok() ? CallLimit::End::kOther
                                                  : CallLimit::End::kExpired;
}

void Call::ConcludeIfIdle() {
  MutexLock lock(mutex_);
  if (done_ || !end_.has_value() || accesses_ > 0) return;
  if (writers_ > 0) written_block_->Renew();
  if (flight_) throttle_.Finish(*flight_, EndForThrottle());
  const auto abandoned = std::exchange(attempts_, {});
  if (!abandoned.empty() && Clock::now() >= deadline_) {
    for (const auto& attempt : abandoned)
      std::ranges::for_each(attempt->leases, &Peer::Lease::RecordExpiry);
  }
  demand_.reset();
  stats_.call_id = id_;
  stats_.round_trip_seconds = Seconds(Clock::now() - start_);
  done_ = true;
  lock.Unlock();
  concluded_.notify_all();
  if (abandoned.empty()) return;
  // A cancellation that waits behind another write needs a thread to send it.
  const EventLoop::Demand demand = ClientLoop().Need(1);
  for (const auto& attempt : abandoned) {
    for (const Peer::Lease& lease : attempt->leases) lease.Cancel(attempt->id);
  }
}

void Call::Poll(EventLoop::Guest& guest) {
  MutexLock lock(mutex_);
  const std::shared_ptr<LocalLink> link = only_link_;
  lock.Unlock();
  if (!link || !guest.admitted()) return guest.PollUntil(done_, deadline_);
  link->SetPolling(true);
  guest.PollUntil(done_, deadline_, [&] { link->TakeResponses(); });
  link->SetPolling(false);
}

absl::Status Call::Wait(ForwardStats* stats) {
  MutexLock lock(mutex_);
  while (!end_.has_value()) {
    if (lock.WaitUntil(concluded_, std::min(deadline_, Clock::now() + kInterruptInterval)))
      continue;
    if (end_.has_value()) break;
    lock.Unlock();
    CheckDeadline();
    const auto& interrupted = directory_->options().interrupted;
    if (interrupted && interrupted()) End(absl::CancelledError("the caller was interrupted"));
    lock.Lock();
  }
  while (!done_) lock.Wait(concluded_);
  if (stats != nullptr) *stats = stats_;
  return end_.value_or(absl::OkStatus());
}

}  // namespace expertd
