// The part of JobPolicy that decides who goes after a failure, and who comes instead.
#include <sys/wait.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "launcher/job/policy.h"
#include "platform/process.h"

namespace hvd::launcher {
namespace {

// A host gets no more spares after so many in a row have ended before they had loaded.
constexpr int kMostFailedSpares = 3;

bool IsAboutOneWorker(const Failure& cause) {
  return cause.IsAboutProcess() || cause.kind == Failure::Kind::kWorkerDidNotRejoin ||
         cause.kind == Failure::Kind::kWorkerDidNotStart;
}

}  // namespace

void JobPolicy::On(const event::HoldsState& holds) {
  Worker& worker = roster_.workers().at(holds.worker);
  worker.holds_state = program_is_elastic_ = true;
  worker.exception.clear();  // The program has caught it.
  if (elastic_ || options_.max_restarts == 0 || phase_ != Phase::kRunning) return;
  elastic_ = true;
  Trace("the program is elastic, so failed ranks are replaced one by one");
  Edit(action::BecomeElastic{});
}

void JobPolicy::On(const event::StandsBy& stands_by) {
  Worker& spare = roster_.workers().at(stands_by.worker);
  spare.stands_by = true;
  spares_failed_.erase(spare.slot.host);
  if (spare.role == Worker::Role::kSpare) Trace("a spare is ready on host " + spare.slot.host);
}

void JobPolicy::On(const event::Raised& raised) {
  roster_.workers().at(raised.worker).exception = raised.identity;
}

void JobPolicy::On(const event::Slow& slow) {
  const Worker& worker = roster_.workers().at(slow.worker);
  if (phase_ != Phase::kRunning || !worker.active()) return;
  WorkerIds leavers = slow.whole_host ? roster_.On(worker.slot.host) : WorkerIds{slow.worker};
  std::erase_if(leavers, [&](int64_t id) { return !roster_.workers()[id].active(); });
  const std::string who =
      Describe(slow.whole_host ? Suspect{worker.slot.host} : AsSuspect(slow.worker));
  const int needed = std::max(min_size_, slow.ranks_needed);
  if (!elastic_ || roster_.CountActive() - std::ssize(leavers) < needed) {
    return Say(absl::StrCat(who, " is slow, but stays, since the job needs ", needed, " ranks"));
  }
  Say(who + " is slow, and leaves at the next commit");
  for (const int64_t id : leavers) roster_.CloseSlot(roster_.workers()[id]);
  if (slow.whole_host) roster_.Leave(worker.slot.host);
}

// A spare that loads takes processor time, so none starts while the job is recovering.
void JobPolicy::KeepSpares() {
  if (options_.spares == 0 || !program_is_elastic_) return;
  std::set<std::string> hosts;
  for (const auto& [id, worker] : roster_.workers()) {
    if (!worker.active()) continue;
    if (!worker.holds_state) return;
    hosts.insert(worker.slot.host);
  }
  for (const std::string& host : hosts) {
    if (spares_failed_[host] < kMostFailedSpares) roster_.AddSpares(host, options_.spares, now_);
  }
}

void JobPolicy::LoseSpare(Worker& spare, const Failure& how) {
  spare.role = Worker::Role::kDismissed;
  const std::string& host = spare.slot.host;
  if (spare.stands_by || !hosts_.contains(host) || hosts_[host] != HostState::kReady) return;
  if (++spares_failed_[host] != kMostFailedSpares) return;
  Say(absl::StrCat("host ", host, " gets no more spares: ", kMostFailedSpares,
                   " have ended before they came to init(), and the last ",
                   DescribeExit(how.wait_status)));
}

// A failed worker is replaced while its host has restarts left. After that it takes its whole host
// out, since the host may well be the reason.
void JobPolicy::LoseWorker(int64_t id, const Failure& cause, bool has_exited) {
  if (options_.source == PolicyOptions::Source::kOffers) return LoseOfferedWorker(id, cause);
  Worker& worker = roster_.workers().at(id);
  const std::string& host = worker.slot.host;
  if (!may_recover() || !IsAboutOneWorker(cause)) return LoseHost(host, cause);
  // The survivors of a program that is not elastic will end too.
  if (!program_is_elastic_ && generation_ > 0 && restarts_left() > 0) {
    Edit(action::End{{id}, cause, /*failed=*/true});
    return Fail(cause);
  }
  if (WIFSIGNALED(cause.wait_status) && WTERMSIG(cause.wait_status) == SIGKILL)
    worker.exception.clear();
  const bool is_replaced = restarts_.Take(host, worker.member);
  const bool others_stay = is_replaced || HasLastHolders(id);
  if (FailIfBug(worker, others_stay && !is_replaced)) {
    return Edit(action::End{{id}, cause, /*failed=*/true});
  }
  if (!others_stay) return LoseHost(host, cause);
  if (is_replaced) {
    Say(absl::StrCat(Describe(cause), "; replacing it (restart ", restarts_.taken(host), " of ",
                     options_.max_restarts, " on its host)"));
  } else {
    roster_.Bar(host, now_);
    Say(absl::StrCat(Describe(cause), "; blacklisting host ", host,
                     ", but its other ranks stay, since they alone hold the job's state"));
  }
  worker.role = Worker::Role::kDismissed;
  worker.exited = has_exited;
  actions_.emplace_back(action::StopWorkers{{id}});
  // Before the rendezvous hears of the end, or it would form a generation without the spare.
  Refit(/*awaits_spares=*/worker.member);
  Edit(action::End{{id}, cause, /*failed=*/true});
}

bool JobPolicy::HasLastHolders(int64_t lost) const {
  const std::string& host = roster_.workers().at(lost).slot.host;
  bool found = false;
  for (const auto& [id, worker] : roster_.workers()) {
    const bool holds = program_is_elastic_ ? worker.holds_state : worker.member;
    if (id == lost || !worker.active() || !holds || losses_.contains(id)) continue;
    if (worker.slot.host != host) return false;
    found = true;
  }
  return found;
}

// An exception that follows the job from host to host is the program's, and no host's.
bool JobPolicy::FailIfBug(const Worker& worker, bool even_on_one_host) {
  if (worker.exception.empty()) return false;
  const std::string& host = worker.slot.host;
  const auto [first, is_new] = host_of_exception_.try_emplace(worker.exception, host);
  if (is_new || (first->second == host && !even_on_one_host)) return false;
  restarts_.Forfeit();
  Fail(NotViable(absl::StrCat("a rank on host ", first->second,
                              " had raised the same exception, so it is taken for a bug")));
  return true;
}

// A scheduler would only offer the same host again, so none is blacklisted.
void JobPolicy::LoseOfferedWorker(int64_t id, const Failure& cause) {
  Worker& worker = roster_.workers().at(id);
  const bool needed = worker.active();
  worker.role = Worker::Role::kDismissed;
  Edit(action::End{{id}, cause, /*failed=*/true});
  actions_.emplace_back(action::StopWorkers{{id}});
  if (options_.backoff) no_offers_until_ = now_ + options_.backoff->shortest;
  if (may_recover()) {
    Say(Describe(cause) + "; asking for another worker");
  } else if (needed && !has_result()) {
    BeginFailing();
  }
}

void JobPolicy::LoseHost(const std::string& host, const Failure& cause) {
  const bool needed = std::ranges::any_of(
      roster_.On(host), [&](int64_t id) { return roster_.workers()[id].active(); });
  Edit(action::End{roster_.Blacklist(host, now_), cause, /*failed=*/true});
  if (may_recover()) {
    Say(absl::StrCat(Describe(cause), "; blacklisting host ", host));
  } else if (needed) {
    BeginFailing();
  }
}

}  // namespace hvd::launcher
