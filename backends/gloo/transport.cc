#include "backends/gloo/transport.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/gloo/pair.h"
#include "backends/link_watch.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

using gloo::transport::Context;
using gloo::transport::Device;
using gloo::transport::UnboundBuffer;

constexpr uint64_t kSlot = 0;
// Gloo's waits have no way to say "no limit".
constexpr std::chrono::milliseconds kForever = std::chrono::years(100);

// Connecting or closing a pair waits up to 10 ms for Gloo's event loop, and connecting also waits
// for the peer. In sequence, those waits would add up along a whole ring.
template <typename Items, typename Action>
void ForEachAtOnce(Items& items, const Action& action) {
  std::vector<std::jthread> threads;
  threads.reserve(items.size());
  for (auto& item : items) threads.emplace_back([&action, &item] { action(item); });
}

class GlooTransport final : public Transport {
 public:
  GlooTransport(TransportOptions options, KeyValueStore& store, std::shared_ptr<Device> device)
      : options_(std::move(options)), store_(store), device_(std::move(device)) {
    if (device_ == nullptr) return;
    watch_ = std::make_unique<LinkWatch>(options_.silence, [this](int site) {
      Tell(site, absl::DeadlineExceededError("its packets get no answer"));
    });
  }

  // Unlike Fail(), destruction lets what was sent reach the peers.
  ~GlooTransport() override {
    watch_.reset();
    ForEachAtOnce(pairs_, [](auto& pair) { pair.second.reset(); });
  }

  absl::Status Connect(std::span<const int> sites) override {
    std::set<int> fresh;
    for (const int site : sites) {
      if (!pairs_.contains(site)) fresh.insert(site);
    }
    for (const int site : fresh) HVD_RETURN_IF_ERROR(Try(site, [&] { return Listen(site); }));
    ForEachAtOnce(fresh, [this](int site) { Try(site, [&] { return Dial(site); }).IgnoreError(); });
    HVD_RETURN_IF_ERROR(Health());
    return Authenticate(fresh);
  }

  absl::Status Send(int site, std::span<const std::byte> data) override {
    return Try(site, [&] {
      Enqueue(sends_, site, data).send(kPeer, kSlot, 0, data.size());
      return absl::OkStatus();
    });
  }

  absl::Status Receive(int site, std::span<std::byte> data) override {
    return Try(site, [&] {
      Enqueue(receives_, site, data).recv(kPeer, kSlot, 0, data.size());
      return absl::OkStatus();
    });
  }

  absl::Status AwaitReceive() override {
    return AwaitOldest(receives_, [](UnboundBuffer& buffer) { buffer.waitRecv(kForever); });
  }

  absl::Status AwaitSends() override {
    while (!sends_.empty()) {
      HVD_RETURN_IF_ERROR(
          AwaitOldest(sends_, [](UnboundBuffer& buffer) { buffer.waitSend(kForever); }));
    }
    return Health();
  }

  void Abort() override {
    Fail(absl::AbortedError("The connections between hosts were aborted")).IgnoreError();
  }

 private:
  struct Message {
    int site;
    std::unique_ptr<UnboundBuffer> buffer;
  };

  static std::string Direction(int from, int to) { return absl::StrCat("gloo/", from, "/", to); }

  absl::Status Health() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  // Returns the first failure, once Gloo has let go of all memory. Closing a pair interrupts its
  // connect(), but not a wait for a half-sent message, so that wait is aborted separately.
  absl::Status Fail(absl::Status cause) {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) return failure_;
    failure_ = std::move(cause);
    failed_.notify_all();
    store_.Cancel();
    ForEachAtOnce(pairs_, [](auto& pair) { pair.second->getPair(kPeer)->close(); });
    if (awaited_ != nullptr) {
      awaited_->abortWaitRecv();
      awaited_->abortWaitSend();
    }
    return failure_;
  }

  // Runs `action`, which concerns `site` and may throw, unless something has already failed.
  template <typename Action>
  absl::Status Try(int site, const Action& action) {
    HVD_RETURN_IF_ERROR(Health());
    absl::Status status;
    try {
      status = action();
    } catch (const std::exception& error) {
      status = absl::UnavailableError(error.what());
      if (options_.on_peer) return TellAndAwaitAbort(site, status);
    }
    if (status.ok()) return status;
    return Fail({status.code(), absl::StrCat("The connection to ", options_.NameOf(site),
                                             " failed: ", status.message())});
  }

  void Tell(int site, absl::Status status) {
    if (!options_.on_peer) return;
    std::unique_lock lock(mutex_);
    // After a failure, connections break because this host has closed them.
    if (!failure_.ok()) return;
    const bool opened_here = opened_here_.contains(site);
    lock.unlock();
    options_.on_peer({site, opened_here, std::move(status)});
  }

  absl::Status TellAndAwaitAbort(int site, absl::Status status) {
    Tell(site, std::move(status));
    std::unique_lock lock(mutex_);
    failed_.wait(lock, [&] { return !failure_.ok(); });
    return failure_;
  }

  absl::Status Listen(int site) {
    std::shared_ptr<Context> context = MakeContextWithPair(device_);
    const std::vector<char> address = context->getPair(kPeer)->address().bytes();
    {
      const std::lock_guard lock(mutex_);
      HVD_RETURN_IF_ERROR(failure_);
      pairs_[site] = std::move(context);
      own_addresses_[site] = address;
    }
    return store_.Set(Direction(options_.host, site), {address.begin(), address.end()});
  }

  absl::Status Dial(int site) {
    HVD_ASSIGN_OR_RETURN(const std::string address, store_.Get(Direction(site, options_.host)));
    Context& context = *pairs_.at(site);
    const std::vector<char> peer(address.begin(), address.end());
    {
      const std::lock_guard lock(mutex_);
      if (OpensConnection(own_addresses_.at(site), peer)) opened_here_.insert(site);
    }
    watch_->Connecting(site);
    context.getPair(kPeer)->connect(peer);
    watch_->Connected(site, SocketOf(context));
    Tell(site, absl::OkStatus());
    return absl::OkStatus();
  }

  // A direction is connected once in a generation, so a proof is of no use a second time.
  absl::Status Authenticate(const std::set<int>& sites) {
    std::map<int, std::pair<std::string, std::string>> proofs;
    for (const int site : sites) {
      auto& [mine, theirs] = proofs[site];
      mine = Prove(options_.secret, Direction(options_.host, site));
      theirs.resize(mine.size());
      HVD_RETURN_IF_ERROR(Receive(site, std::as_writable_bytes(std::span(theirs))));
      HVD_RETURN_IF_ERROR(Send(site, std::as_bytes(std::span(mine))));
    }
    for (const int site : sites) {
      HVD_RETURN_IF_ERROR(AwaitReceive());
      if (!IsProof(proofs[site].second, options_.secret, Direction(site, options_.host))) {
        return Fail(absl::PermissionDeniedError(absl::StrCat(
            "What connected as ", options_.NameOf(site), " does not know the job's secret")));
      }
    }
    return AwaitSends();
  }

  UnboundBuffer& Enqueue(std::deque<Message>& queue, int site, std::span<const std::byte> data) {
    void* memory = const_cast<std::byte*>(data.data());  // Gloo has one type for both directions.
    queue.push_back({site, pairs_.at(site)->createUnboundBuffer(memory, data.size())});
    return *queue.back().buffer;
  }

  absl::Status AwaitOldest(std::deque<Message>& queue, void (*wait)(UnboundBuffer&)) {
    UnboundBuffer& buffer = *queue.front().buffer;
    {
      const std::lock_guard lock(mutex_);
      awaited_ = &buffer;
    }
    Try(queue.front().site, [&] {
      wait(buffer);
      return absl::OkStatus();
    }).IgnoreError();
    const std::lock_guard lock(mutex_);
    awaited_ = nullptr;
    queue.pop_front();
    return failure_;  // An aborted wait returns like any other.
  }

  const TransportOptions options_;
  KeyValueStore& store_;
  const std::shared_ptr<Device> device_;

  std::mutex mutex_;  // Guards this block. The calling thread reads `pairs_` without it.
  std::condition_variable failed_;
  absl::Status failure_;
  std::map<int, std::shared_ptr<Context>> pairs_;
  std::map<int, std::vector<char>> own_addresses_;
  std::set<int> opened_here_;
  UnboundBuffer* awaited_ = nullptr;

  std::deque<Message> sends_;
  std::deque<Message> receives_;
  std::unique_ptr<LinkWatch> watch_;
};

// Gloo's event loop spins while a caller holds a pair's lock, so it must not preempt that caller.
// The loop's thread inherits the scheduling policy of the thread that makes the device.
std::shared_ptr<Device> MakeDevice(const std::string& address) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param priority{};
                      sched_setscheduler(0, SCHED_BATCH, &priority);
                      return gloo::transport::tcp::CreateDevice(address.c_str());
                    })
      .get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> MakeGlooTransport(const TransportOptions& options,
                                                             KeyValueStore& store) {
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return std::make_unique<GlooTransport>(
        options, store, options.host_count > 1 ? MakeDevice(options.address) : nullptr);
  } catch (const std::exception& error) {
    return absl::UnavailableError(
        absl::StrCat("Gloo can't listen on ", options.address, ": ", error.what()));
  }
}

}  // namespace hvd
