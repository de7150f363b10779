#include "backends/fabric/transport.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "backends/algorithms/backend.h"
#include "backends/fabric/messenger.h"
#include "backends/fabric/waiter.h"
#include "platform/crypto.h"
#include "platform/event_loop.h"
#include "platform/status_macros.h"

namespace hvd::fabric {
namespace {

using Clock = std::chrono::steady_clock;

// A call holds the lock even while it sleeps, and drives the provider itself. Between calls the
// tender, a thread, does that now and then: peers need beats, and a provider may still owe them an
// acknowledgement.
class FabricTransport final : public Transport {
 public:
  FabricTransport(TransportOptions job, Options options, KeyValueStore& store)
      : job_(std::move(job)),
        options_(std::move(options)),
        store_(store),
        period_(job_.silence / Pulse::kPeriodsPerSilence),
        tender_([this](const std::stop_token& stop) { Tend(stop); }) {}

  // Unlike a failure, destruction lets what was sent reach the peers.
  ~FabricTransport() override {
    tender_.request_stop();
    tender_.join();
    if (!messenger_ || !messenger_->IsIdle() || messenger_->first_fault()) return;
    const Clock::time_point deadline = Clock::now() + job_.silence;
    Await([&] { return messenger_->TakeLeave() || Clock::now() > deadline; }).IgnoreError();
  }

  absl::Status Connect(std::span<const int> sites) override {
    std::unique_lock lock(mutex_);
    HVD_RETURN_IF_ERROR(Health());
    if (!messenger_) {
      auto opened = Messenger::Open(job_, options_);
      if (!opened.ok()) return Fail(opened.status());
      messenger_ = *std::move(opened);
    }
    std::vector<int> fresh;
    for (const int site : sites) {
      if (greetings_.try_emplace(site).second) fresh.push_back(site);
    }
    if (fresh.empty()) return absl::OkStatus();
    const std::string card =
        absl::StrCat(messenger_->Protocol(), "\n", messenger_->endpoint().address());
    connecting_ = true;
    lock.unlock();
    {
      // At once, or a site that is late would make this one look silent to the others.
      std::vector<std::jthread> threads;
      threads.reserve(fresh.size());
      for (const int site : fresh) threads.emplace_back([&, site] { Greet(site, card); });
    }
    lock.lock();
    connecting_ = false;
    return Authenticate(fresh);
  }

  absl::Status Send(int site, std::span<const std::byte> data) override {
    const std::lock_guard lock(mutex_);
    HVD_RETURN_IF_ERROR(Health());
    messenger_->Send(site, data);
    return absl::OkStatus();
  }

  absl::Status Receive(int site, std::span<std::byte> data) override {
    const std::lock_guard lock(mutex_);
    HVD_RETURN_IF_ERROR(Health());
    unawaited_.push_back({site, messenger_->Receive(site, data)});
    return absl::OkStatus();
  }

  absl::Status AwaitReceive() override {
    const std::lock_guard lock(mutex_);
    HVD_RETURN_IF_ERROR(Health());
    const Expected oldest = unawaited_.front();
    unawaited_.pop_front();
    return Await([&] { return messenger_->HasReceived(oldest.site, oldest.ticket); });
  }

  absl::Status AwaitSends() override {
    const std::lock_guard lock(mutex_);
    if (!messenger_) return Health();
    return Await([&] { return messenger_->HasSentAll(); });
  }

  // Whoever holds the lock, or takes it next, closes the endpoint before it reports the failure.
  void Abort() override {
    aborted_ = true;
    RaiseSignal(abort_signal_.get());
    store_.Cancel();
  }

 private:
  struct Expected {
    int site;
    uint64_t ticket;
  };
  // The first message in each direction.
  struct Greeting {
    std::string proof_sent;
    std::string proof_received;
    std::string claim_expected;
    uint64_t ticket = 0;
  };

  static std::string Direction(int from, int to) { return absl::StrCat("fabric/", from, "/", to); }

  // Swaps cards with `site` through the store, and starts the proofs. It takes the lock, which all
  // the methods below it need, except Tend().
  void Greet(int site, const std::string& card) {
    const absl::Status set = store_.Set(Direction(job_.host, site), card);
    const absl::StatusOr<std::string> theirs =
        set.ok() ? store_.Get(Direction(site, job_.host)) : set;
    const std::lock_guard lock(mutex_);
    if (!Health().ok()) return;
    const absl::Status status = theirs.ok() ? StartProofs(site, card, *theirs) : theirs.status();
    if (!status.ok()) FailWith(site, status).IgnoreError();
  }

  // A proof covers both endpoints' addresses, so it is of no use to any other endpoint.
  absl::Status StartProofs(int site, const std::string& card, const std::string& their_card) {
    const std::pair<std::string, std::string> theirs =
        absl::StrSplit(their_card, absl::MaxSplits('\n', 1));
    if (theirs.first != messenger_->Protocol()) {
      return absl::FailedPreconditionError(
          absl::StrCat("it uses ", theirs.first, ", but this host ", messenger_->Protocol(),
                       ". All hosts need the same FI_PROVIDER and version of libfabric"));
    }
    HVD_RETURN_IF_ERROR(messenger_->AddPeer(site, theirs.second));
    Greeting& greeting = greetings_.at(site);
    greeting.proof_sent = Prove(job_.secret, Direction(job_.host, site) + card + their_card);
    greeting.claim_expected = Direction(site, job_.host) + their_card + card;
    greeting.proof_received.resize(greeting.proof_sent.size());
    greeting.ticket =
        messenger_->Receive(site, std::as_writable_bytes(std::span(greeting.proof_received)));
    messenger_->Send(site, std::as_bytes(std::span(greeting.proof_sent)));
    return absl::OkStatus();
  }

  absl::Status Authenticate(std::span<const int> sites) {
    for (const int site : sites) {
      const Greeting& greeting = greetings_.at(site);
      HVD_RETURN_IF_ERROR(Await([&] { return messenger_->HasReceived(site, greeting.ticket); }));
      if (!IsProof(greeting.proof_received, job_.secret, greeting.claim_expected)) {
        return Fail(absl::PermissionDeniedError(absl::StrCat(
            "What connected as ", job_.NameOf(site), " does not know the job's secret")));
      }
      if (job_.on_peer) job_.on_peer({site, job_.host < site, absl::OkStatus()});
    }
    return Await([&] { return messenger_->HasSentAll(); });
  }

  absl::Status Health() {
    if (failure_.ok() && aborted_) {
      return Fail(absl::AbortedError("The connections between hosts were aborted"));
    }
    return failure_;
  }

  // Returns the first failure, once the provider has let go of all memory.
  absl::Status Fail(absl::Status cause) {
    failure_.Update(std::move(cause));
    messenger_.reset();
    store_.Cancel();
    return failure_;
  }

  absl::Status FailWith(int site, const absl::Status& cause) {
    return Fail({cause.code(), absl::StrCat("The connection to ", job_.NameOf(site),
                                            " failed: ", cause.message())});
  }

  // Returns whether a piece has finished.
  absl::StatusOr<bool> Progress() {
    HVD_RETURN_IF_ERROR(Health());
    absl::StatusOr<bool> moved = messenger_->Progress();
    if (!moved.ok()) return Fail(moved.status());
    if (const Clock::time_point now = Clock::now(); now >= next_beat_) {
      next_beat_ = now + period_;
      messenger_->BeatAndListen();
    }
    if (!messenger_->first_fault() || told_owner_) return moved;
    const Messenger::Fault fault = *messenger_->first_fault();
    if (!job_.on_peer) return FailWith(fault.site, fault.status);
    // Beats go on until the owner aborts, so that other hosts don't blame this one.
    told_owner_ = true;
    job_.on_peer({fault.site, job_.host < fault.site, fault.status});
    return moved;
  }

  template <typename Condition>
  absl::Status Await(const Condition& is_done) {
    ++waits_;
    for (Waiter waiter;;) {
      HVD_ASSIGN_OR_RETURN(const bool moved, Progress());
      if (!messenger_->first_fault() && is_done()) return absl::OkStatus();
      if (moved) {
        waiter = {};
      } else {
        waiter.Pause(messenger_->endpoint(), messenger_->must_retry(), abort_signal_.get());
      }
    }
  }

  void Tend(const std::stop_token& stop) {
    constexpr std::chrono::milliseconds kWhileInUse{10};
    constexpr std::chrono::milliseconds kWhileIdle{100};
    constexpr int kRoundsUntilIdle = 50;
    pthread_setname_np(pthread_self(), "hvd-fabric");
    std::mutex own;
    std::unique_lock asleep(own);
    std::condition_variable_any stopped;
    uint64_t waits_seen = 0;
    for (int64_t unused_rounds = 0; !stop.stop_requested(); ++unused_rounds) {
      const auto nap = unused_rounds < kRoundsUntilIdle ? kWhileInUse : kWhileIdle;
      stopped.wait_for(asleep, stop, std::min(nap, period_), [] { return false; });
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (!lock || !messenger_) continue;
      if (std::exchange(waits_seen, waits_) != waits_ || connecting_) unused_rounds = 0;
      while (Progress().value_or(false)) {
      }
    }
  }

  const TransportOptions job_;
  const Options options_;
  KeyValueStore& store_;
  const std::chrono::milliseconds period_;
  const Fd abort_signal_ = MakeSignal();
  std::atomic<bool> aborted_ = false;

  std::mutex mutex_;  // Guards this block.
  std::map<int, Greeting> greetings_;
  std::unique_ptr<Messenger> messenger_;  // From the first Connect() until a failure.
  std::deque<Expected> unawaited_;
  absl::Status failure_;
  Clock::time_point next_beat_;
  uint64_t waits_ = 0;
  bool connecting_ = false;
  bool told_owner_ = false;

  std::jthread tender_;
};

}  // namespace

std::unique_ptr<Transport> MakeTransport(const TransportOptions& job, const Options& options,
                                         KeyValueStore& store) {
  return std::make_unique<FabricTransport>(job, options, store);
}

std::unique_ptr<Backend> MakeBackend(const TransportOptions& job, const Options& options,
                                     KeyValueStore& store) {
  return hvd::MakeBackend(MakeTransport(job, options, store),
                          {.tree_threshold_bytes = job.tree_threshold_bytes});
}

}  // namespace hvd::fabric
