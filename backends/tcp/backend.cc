// Messages need no framing, since both ends know each one's size. A large one is cut into pieces,
// which take the peer's connections in turn. Both ends cut alike.
#include "backends/tcp/backend.h"

#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <map>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "backends/algorithms/backend.h"
#include "backends/link_watch.h"
#include "backends/tcp/connector.h"
#include "backends/tcp/pump.h"
#include "platform/event_loop.h"
#include "platform/process.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {
namespace {

// A smaller message takes the first connection, and so involves no other thread. No piece is
// smaller either, since it would fill less than one of the kernel's largest packets.
constexpr size_t kLeastPieceBytes = 64 << 10;

class TcpTransport final : public Transport {
 public:
  TcpTransport(TransportOptions options, TcpOptions tcp, KeyValueStore& store)
      : options_(std::move(options)), tcp_(std::move(tcp)), store_(store) {}

  // Unlike a failure, destruction lets what was sent reach the peers.
  ~TcpTransport() override {
    watch_.reset();
    StopHelpers();
  }

  absl::Status Start() {
    HVD_RETURN_IF_ERROR(AddPump());
    if (options_.host_count == 1) return absl::OkStatus();
    failed_signal_ = MakeSignal();
    if (!failed_signal_.valid()) return SystemError("can't make an eventfd");
    HVD_ASSIGN_OR_RETURN(const std::vector<Interface> all, ListInterfaces());
    HVD_ASSIGN_OR_RETURN(auto offer, OfferInterfaces(all, options_.address, tcp_));
    for (Interface& each : offer) {
      if (each.has_hardware && each.megabits == 0) each.megabits = tcp_.link_megabits;
    }
    // Better now than at the first connection, which only some hosts listen for.
    HVD_RETURN_IF_ERROR(ListenTcp(offer.front().address).status());
    for (int n = ThreadsFor(offer, static_cast<int>(AllowedCpus().size()), tcp_); n > 1; --n) {
      HVD_RETURN_IF_ERROR(AddPump());
    }
    std::optional<TlsKey> key;
    if (tcp_.encrypt) {
      HVD_ASSIGN_OR_RETURN(key, TlsKey::Derive(options_.secret, "tensors"));
    }
    watch_.emplace(options_.silence, [this](int site) {
      OnBroken(site, absl::DeadlineExceededError("its packets get no answer"));
    });
    connector_.emplace(TcpConnector::Context{options_, tcp_, store_, std::move(offer),
                                             std::move(key), failed_signal_.get(),
                                             [this](int site) { watch_->Connecting(site); },
                                             [this](int site, absl::Status cause) {
                                               OnBroken(site, std::move(cause));
                                               failed_.wait(false);
                                             }});
    for (size_t i = 1; i < pumps_.size(); ++i) {
      helpers_.emplace_back([this, &pump = pumps_[i]] {
        pthread_setname_np(pthread_self(), "hvd-tcp");
        pump.RunUntil([this] { return stopping_.load(); });
      });
    }
    return absl::OkStatus();
  }

  absl::Status Connect(std::span<const int> sites) override {
    HVD_RETURN_IF_ERROR(Health());
    std::set<int> fresh;
    for (const int site : sites) {
      if (!peers_.contains(site)) fresh.insert(site);
    }
    {
      // One thread for each, because a peer that is late must not make the others wait.
      std::vector<std::jthread> threads;
      threads.reserve(fresh.size());
      for (const int site : fresh) {
        threads.emplace_back([this, site, &peer = peers_[site]] { ConnectPeer(site, peer); });
      }
    }
    return Health();
  }

  absl::Status Send(int site, std::span<const std::byte> data) override {
    HVD_RETURN_IF_ERROR(Health());
    Peer& peer = peers_.at(site);
    Stripe(peer, peer.next_send, data, unsent_, &Pump::Order::send);
    return absl::OkStatus();
  }

  absl::Status Receive(int site, std::span<std::byte> data) override {
    HVD_RETURN_IF_ERROR(Health());
    Peer& peer = peers_.at(site);
    Stripe(peer, peer.next_receive, data, unreceived_.emplace_back(0), &Pump::Order::receive);
    return absl::OkStatus();
  }

  absl::Status AwaitReceive() override {
    HVD_RETURN_IF_ERROR(Health());
    HVD_RETURN_IF_ERROR(Await(unreceived_.front()));
    unreceived_.pop_front();
    return absl::OkStatus();
  }

  absl::Status AwaitSends() override { return Await(unsent_); }

  void Abort() override { Fail(absl::AbortedError("The connections between hosts were aborted")); }

 private:
  struct Peer {
    std::deque<Pump::Connection>
        connections;  // The nth belongs to the nth pump, modulo their number.
    size_t next_send = 0, next_receive = 0;
  };

  absl::Status AddPump() {
    Fd signal = MakeSignal();
    if (!signal.valid()) return SystemError("can't make an eventfd");
    pumps_.emplace_back(std::move(signal), Pump::Events{[this] { pumps_.front().Wake(); },
                                                        [this](int site, absl::Status cause) {
                                                          OnBroken(site, std::move(cause));
                                                        }});
    return absl::OkStatus();
  }

  void ConnectPeer(int site, Peer& peer) {
    absl::StatusOr<std::vector<TcpStream>> streams = connector_->Connect(site);
    if (!streams.ok()) return FailAbout(site, streams.status());
    for (TcpStream& stream : *streams) {
      watch_->Connected(site, stream.fd());
      peer.connections.push_back({.site = site, .stream = std::move(stream)});
    }
    if (options_.on_peer && !failed_) options_.on_peer({site, connector_->Opens(site), {}});
  }

  template <typename Byte>
  void Stripe(Peer& peer, size_t& next, std::span<Byte> data, std::atomic<int>& unfinished,
              Pump::Piece<Byte> Pump::Order::*direction) {
    if (data.empty()) return;
    const size_t width = peer.connections.size();
    const size_t count = std::clamp<size_t>(data.size() / kLeastPieceBytes, 1, width);
    unfinished.fetch_add(static_cast<int>(count));
    const size_t first = data.size() < kLeastPieceBytes ? 0 : std::exchange(next, next + count);
    // This thread's own pieces come last, so that the helpers work meanwhile.
    for (const bool own : {false, true}) {
      for (size_t i = 0; i < count; ++i) {
        const size_t index = (first + i) % width;
        if ((index % pumps_.size() == 0) != own) continue;
        const size_t begin = data.size() * i / count, end = data.size() * (i + 1) / count;
        Pump::Order order = {.connection = &peer.connections[index]};
        order.*direction = {data.subspan(begin, end - begin), &unfinished};
        Pump& pump = pumps_[index % pumps_.size()];
        own ? pump.Add(order) : pump.Post(order);
      }
    }
  }

  absl::Status Await(const std::atomic<int>& unfinished) {
    pumps_.front().RunUntil([&] { return unfinished.load() == 0 || failed_.load(); });
    return Health();
  }

  // For the calling thread. It reports a failure only once no thread can touch a message again.
  absl::Status Health() {
    if (!failed_) return absl::OkStatus();
    StopHelpers();
    // The descriptors stay open, because the watch has them.
    for (const auto& [site, peer] : peers_) {
      for (const Pump::Connection& it : peer.connections) shutdown(it.stream.fd(), SHUT_RDWR);
    }
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void StopHelpers() {
    stopping_ = true;
    for (Pump& pump : pumps_) pump.Wake();
    helpers_.clear();
  }

  // This and the next two are for any thread.
  void OnBroken(int site, absl::Status cause) {
    if (!options_.on_peer) return FailAbout(site, cause);
    // After a failure, connections break because this host has closed them.
    if (!failed_) options_.on_peer({site, connector_->Opens(site), std::move(cause)});
  }

  void FailAbout(int site, const absl::Status& cause) {
    Fail({cause.code(),
          absl::StrCat("The connection to ", options_.NameOf(site), " failed: ", cause.message())});
  }

  void Fail(absl::Status cause) {
    const std::lock_guard lock(mutex_);
    if (failed_) return;
    failure_ = std::move(cause);
    failed_ = true;
    failed_.notify_all();
    store_.Cancel();
    if (failed_signal_.valid()) RaiseSignal(failed_signal_.get());
    pumps_.front().Wake();
  }

  const TransportOptions options_;
  const TcpOptions tcp_;
  KeyValueStore& store_;

  std::mutex mutex_;
  absl::Status failure_;  // Guarded by mutex_.
  std::atomic<bool> failed_ = false;
  Fd failed_signal_;

  std::optional<TcpConnector> connector_;
  std::map<int, Peer> peers_;
  // How many pieces are unfinished: of all sends, and of each receive that has not been awaited.
  std::atomic<int> unsent_ = 0;
  std::deque<std::atomic<int>> unreceived_;

  std::deque<Pump> pumps_;  // The calling thread runs the first, and a helper each of the others.
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> helpers_;
  std::optional<LinkWatch> watch_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> MakeTcpTransport(const TransportOptions& options,
                                                            const TcpOptions& tcp,
                                                            KeyValueStore& store) {
  auto transport = std::make_unique<TcpTransport>(options, tcp, store);
  HVD_RETURN_IF_ERROR(transport->Start());
  return transport;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeTcpBackend(const TransportOptions& options,
                                                        const TcpOptions& tcp,
                                                        KeyValueStore& store) {
  HVD_ASSIGN_OR_RETURN(auto transport, MakeTcpTransport(options, tcp, store));
  return MakeBackend(std::move(transport), {.tree_threshold_bytes = options.tree_threshold_bytes});
}

}  // namespace hvd
