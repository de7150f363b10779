#include "client/runtime/session.h"

#include <pthread.h>
#include <sched.h>

#include <cstring>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "client/runtime/background_thread.h"
#include "client/runtime/demand.h"
#include "client/runtime/outputs.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// How often a sleeping thread with work in flight checks that the agent is alive.
constexpr milliseconds kHealthInterval{40};
// Held GPU requests go after this long, in case their rank never waits while other ranks do.
constexpr milliseconds kLongestHold{2000};
// For an abandoned operation whose last rank may have come just in time.
constexpr milliseconds kLastChance{1000};
// A stopped rank must not keep the others from exiting for ever.
constexpr milliseconds kLongestShutdown{60000};

absl::Status InheritedError() {
  return absl::CancelledError(
      "Horovod has been shut down in this process, a forked child of the rank that called init()");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const Hello& hello,
                                                       const std::function<bool()>& interrupted) {
  HVD_ASSIGN_OR_RETURN(auto link, AgentLink::Join(hello, interrupted));
  auto session = std::make_shared<Session>(std::move(link));
  HVD_RETURN_IF_ERROR(session->executor_.AddGlobalSet());
  HVD_ASSIGN_OR_RETURN(session->progress_thread_, StartBackgroundThread([self = session.get()] {
                         self->RunProgressThread();
                       }));
  return session;
}

Session::Session(std::unique_ptr<AgentLink> link)
    : link_(std::move(link)),
      block_(link_->own_block()),
      ledger_(*link_),
      device_(*link_, ledger_),
      executor_(*link_, ledger_, device_) {}

absl::Status Session::Submit(const OpPtr& op, bool will_wait, std::optional<void*> stream) {
  if (inherited()) return InheritedError();
  try {
    return TrySubmit(op, will_wait, stream);
  } catch (const std::bad_alloc&) {
    // The ledger may be half updated. If it has entered the operation, the abort finishes that too.
    executor_.Abort(SystemError("libhvd can't go on", ENOMEM));
    return op->done() ? absl::OkStatus() : ledger_.closed();
  }
}

absl::Status Session::TrySubmit(const OpPtr& op, bool will_wait, std::optional<void*> stream) {
  const bool has_callback = op->on_done != nullptr;
  // Only a thread that waits takes a call out of a huddle that is stuck.
  Ledger::Manner manner{.will_wait = will_wait && (!has_callback || op->device_ordinal != HVD_CPU)};
  if (op->device_ordinal != HVD_CPU) {
    const absl::StatusOr<int64_t> hold_bytes = device_.Prepare(*op, stream);
    // Programs pass their local rank to join() even on hosts without a GPU.
    const bool needed = op->signature().kind != Kind::kJoin || device_.in_use();
    if (needed) HVD_RETURN_IF_ERROR(hold_bytes.status());
    if (!has_callback) manner.hold_bytes = hold_bytes.value_or(0);
  }
  if (op->allocates_outputs && ShouldReserveOutputs(*op)) {
    if (const auto set = ledger_.FindSet(op->request.set)) ReserveOutputs(*set, *op);
  }
  const Clock::time_point now = Clock::now();
  if (!will_wait) op->left_at = now;
  if (has_callback) op->awaited_since = now;
  if (will_wait) CheckHealthIfDue(now);
  if (absl::Status refused = ledger_.Submit(op, manner); !refused.ok()) {
    if (!FinishNamesake(*op)) return refused;
    HVD_RETURN_IF_ERROR(ledger_.Submit(op, manner));
  }
  if (has_callback) {
    Urge(*link_, *op);
    block_.progress_bell.Ring();
  }
  return absl::OkStatus();
}

// Calls that meet without the agent never sleep for long, and would not notice its loss.
void Session::CheckHealthIfDue(Clock::time_point now) {
  if (now < next_health_check_.load(std::memory_order_relaxed)) return;
  next_health_check_.store(now + kHealthInterval, std::memory_order_relaxed);
  executor_.CheckHealth();
}

absl::Status Session::SubmitMessage(const OpPtr& op, PostCallPtr call, bool will_wait,
                                    std::optional<void*> stream) {
  if (inherited()) return InheritedError();
  const bool has_callback = call->has_callback;
  const Clock::time_point now = Clock::now();
  op->left_at = now;
  // As a caller, for whom the progress thread stands back and leaves the turn.
  block_.callers.fetch_add(1);
  const absl::Cleanup hand_over = [this] { HandOver(); };
  try {
    if (op->device_ordinal != HVD_CPU) HVD_RETURN_IF_ERROR(device_.Prepare(*op, stream).status());
    HVD_RETURN_IF_ERROR(executor_.SubmitMessage(op, std::move(call)));
  } catch (const std::bad_alloc&) {
    executor_.Abort(SystemError("libhvd can't go on", ENOMEM));
    return op->done() ? absl::OkStatus() : ledger_.closed();
  }
  CheckHealthIfDue(now);
  if (has_callback) {
    Urge(*link_, *op);
    block_.progress_bell.Ring();
  } else if (!will_wait) {
    executor_.Drive();  // Mail that came while this rank was idle has woken nobody.
  }
  return absl::OkStatus();
}

// A program may reuse a name without waiting, because under Horovod the earlier collective would
// long have finished. Here that work may have been put off, so this does it. Returns whether the
// name has become free.
bool Session::FinishNamesake(const Op& op) {
  const OpPtr earlier = ledger_.Namesake(op);
  if (!earlier || earlier->left_at == Clock::time_point()) return false;
  const auto age = std::chrono::floor<milliseconds>(Clock::now() - earlier->left_at);
  return age >= milliseconds(5) && Wait(*earlier, std::min(age, kLongestHold));
}

bool Session::Spin(Clock::duration idle) {
  const bool crowded = link_->welcome().crowded;
  if (idle > microseconds(crowded ? 50 : 150)) return false;
  if (crowded || link_->topology().host_count > 1) {
    sched_yield();  // The agent, or the rank that we wait for, may need this processor.
    return true;
  }
  // Two ranks that yield to each other stay on one processor while another is idle. A sleep parts
  // them, since the kernel wakes a thread on an idle one.
  if (shares_processor_.load(std::memory_order_relaxed)) return shares_processor_ = false;
  if (idle <= microseconds(4)) {
    Pause();
    return true;
  }
  const Clock::time_point before = Clock::now();
  sched_yield();
  if (Clock::now() - before > microseconds(5)) shares_processor_ = true;
  return true;
}

Session::Clock::duration Session::LongestSleep() const {
  return device_.needs_polling() ? microseconds(500) : kHealthInterval;
}

bool Session::WorkUntil(const auto& done, const auto& before_sleep, Timeout timeout) {
  block_.callers.fetch_add(1);
  std::optional<Clock::time_point> began, idle_since;
  for (unsigned turn = 1; !done(); ++turn) {
    const bool progressed = executor_.Drive();
    if (progressed) idle_since.reset();
    if (progressed && turn % 256 != 0) continue;  // The clock is not worth reading every time.

    const Clock::time_point now = Clock::now();
    if (!began) began = now;
    if (timeout && now - *began >= *timeout) break;
    if (!idle_since) idle_since = now;
    if (Spin(now - *idle_since)) continue;

    before_sleep(now - *began);
    const uint32_t ticket = block_.caller_bell.Arm();
    if (executor_.Drive() || done()) {
      idle_since.reset();
      continue;
    }
    Clock::duration sleep = LongestSleep();
    if (timeout) sleep = std::min(sleep, *began + *timeout - now);
    block_.caller_bell.Sleep(ticket, sleep);
    if (Clock::now() - now >= sleep) executor_.CheckHealth();
  }
  if (began)
    block_.waited_nanos.fetch_add((Clock::now() - *began).count(), std::memory_order_relaxed);
  HandOver();
  return done();
}

void Session::HandOver() {
  const bool last = block_.callers.fetch_sub(1) == 1;
  if (ledger_.in_flight() == 0) return;
  if (!last) {
    block_.caller_bell.Ring();
  } else if ((link_->segment().in_demand() || device_.in_use()) && executor_.Drive()) {
    // Peers skip the progress bell while a caller waits here, so more work may be left unannounced.
    block_.progress_bell.Ring();
  }
}

bool Session::Wait(Op& op, Timeout timeout) {
  if (inherited()) {
    op.status = InheritedError();
    op.flags.fetch_or(Op::kDone);
    return true;
  }
  ledger_.Release();
  if (!block_.submissions.empty()) link_->segment().WakeAgent();
  const auto before_sleep = [&](Clock::duration waited) {
    Urge(*link_, op);
    if (waited < kHealthInterval) return;
    executor_.GiveUpHuddles();
    WakePeers(*link_);
    if (!(op.flags.load() & Op::kBlocked)) NoteBlocked(op, "");
  };
  if (WorkUntil([&] { return op.done(); }, before_sleep, timeout)) return true;
  // The caller wants the result but will not work for it, so the progress thread must.
  if (!(op.flags.load() & Op::kUrgent)) block_.progress_bell.Ring();
  Urge(*link_, op);
  executor_.GiveUpHuddles();
  // The agent sees no message by itself, so it must hear of one that is only polled too.
  if (op.is_message && !(op.flags.load() & Op::kBlocked) &&
      Clock::now() - op.left_at >= kHealthInterval) {
    NoteBlocked(op, "");
  }
  executor_.CheckHealth();
  return op.done();
}

void Session::NoteBlocked(Op& op, const char* location) {
  if (inherited() || (op.flags.fetch_or(Op::kBlocked) & Op::kDone)) return;
  std::string place = std::string(location).substr(0, 512);
  if (op.is_message) return executor_.NoteBlockedMessage(op, std::move(place));
  ledger_.Send(Blocked{op.request.set, op.request.name, std::move(place)});
  if (op.done()) ledger_.Send(Blocked{});
}

bool Session::Abandon(Op& op, const char* reason) {
  if (!inherited()) executor_.GiveUpHuddles();
  if (!inherited() && executor_.Detach(op)) {
    ledger_.Send(Blocked{});
    return true;
  }
  if (Wait(op, kLastChance)) return false;
  executor_.Abort(absl::UnavailableError(reason));
  Wait(op, std::nullopt);
  return true;
}

absl::Status Session::Check() {
  if (inherited()) return InheritedError();
  while (!executor_.CheckHealth()) {
    if (!executor_.Drive()) std::this_thread::sleep_for(microseconds(100));
  }
  // The GPU may have run dry only because a failure has just freed it.
  executor_.CheckHealth();
  executor_.Drive();
  // After an orderly shutdown, all that had finished is good.
  const absl::Status closed = ledger_.closed();
  return absl::IsCancelled(closed) ? absl::OkStatus() : closed;
}

absl::Status Session::ChangeTimeline(const SetTimeline& change) {
  if (inherited()) return InheritedError();
  if (link_->topology().rank != 0) return absl::OkStatus();
  const std::lock_guard one_at_a_time(timeline_mutex_);
  const HostBlock& host = link_->segment().host();
  const uint32_t before = host.timeline_answers.load();
  const auto answered = [&] { return host.timeline_answers.load() != before; };
  ledger_.Send(change);
  WorkUntil([&] { return answered() || executor_.ended(); }, [](Clock::duration) {}, std::nullopt);
  // The end of a generation completes the file too, so a rank that has left is no error here.
  if (!answered()) return change.path.empty() ? absl::OkStatus() : ledger_.closed();
  const std::string error(host.timeline_error,
                          strnlen(host.timeline_error, sizeof(host.timeline_error)));
  return error.empty() ? absl::OkStatus() : absl::InvalidArgumentError(error);
}

void Session::Shutdown() {
  if (inherited()) return;
  std::call_once(shut_down_, [this] {
    ledger_.Release();
    ledger_.Send(Leave{});
    link_->segment().host().demand.fetch_add(1);
    WorkUntil([&] { return executor_.ended(); }, [&](Clock::duration) { WakePeers(*link_); },
              kLongestShutdown);
    executor_.End(absl::CancelledError("Horovod has been shut down"));
    progress_thread_.join();
    link_->HangUp();
  });
}

void Session::RunProgressThread() {
  pthread_setname_np(pthread_self(), "hvd-progress");
  Clock::time_point checked = Clock::now();
  while (!executor_.ended()) {
    const uint32_t ticket = block_.progress_bell.Arm();
    if (block_.callers.load() == 0 && executor_.Drive()) {
      // Disarmed while at work, so that peers make no system calls to wake this thread.
      block_.progress_bell.Disarm();
      while (block_.callers.load() == 0 && executor_.Drive()) {
      }
      continue;
    }
    if (executor_.ended()) break;
    if (ledger_.in_flight() == 0 && !device_.in_use() && !executor_.has_mail()) {
      block_.progress_bell.Sleep(ticket);
      continue;
    }
    block_.progress_bell.Sleep(ticket, LongestSleep());
    if (const Clock::time_point now = Clock::now(); now - checked >= kHealthInterval) {
      checked = now;
      ledger_.Release(kLongestHold);
      executor_.CheckHealth();
    }
  }
  executor_.DrainDevice();
}

}  // namespace hvd
