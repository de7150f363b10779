#include "tests/backends/algorithms/memory_transport.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <set>
#include <vector>

namespace hvd {

struct MemoryNetworks::Network {
  struct Link {
    std::deque<std::span<const std::byte>> sends;
    std::deque<std::span<std::byte>> receives;
    int64_t unawaited = 0;  // Messages that have been delivered.
  };
  struct End {
    std::condition_variable changed;
    std::set<int> dialled;
    std::map<int, Link> links;  // By the sender.
    int64_t sends_in_flight = 0;
    bool aborted = false;
  };

  explicit Network(int sites) : ends(sites) {}

  std::mutex mutex;
  std::vector<End> ends;
};

namespace {

using Network = MemoryNetworks::Network;

class MemoryTransport final : public Transport {
 public:
  MemoryTransport(std::shared_ptr<Network> network, int site, Traffic* traffic)
      : network_(std::move(network)), site_(site), traffic_(traffic ? *traffic : unread_) {}

  absl::Status Connect(std::span<const int> sites) override {
    std::unique_lock lock(network_->mutex);
    for (const int site : sites) {
      traffic_.connections += End(site_).dialled.insert(site).second;
      End(site).changed.notify_all();
    }
    return Await(lock, [&] {
      return std::ranges::all_of(sites,
                                 [&](int site) { return End(site).dialled.contains(site_); });
    });
  }

  absl::Status Send(int site, std::span<const std::byte> data) override {
    const std::lock_guard lock(network_->mutex);
    Expect(End(site_).dialled.contains(site), "messages only between connected sites");
    ++traffic_.messages;
    traffic_.bytes += std::ssize(data);
    ++End(site_).sends_in_flight;
    End(site).links[site_].sends.push_back(data);
    return Deliver(site_, site);
  }

  absl::Status Receive(int site, std::span<std::byte> data) override {
    const std::lock_guard lock(network_->mutex);
    sources_.push_back(site);
    End(site_).links[site].receives.push_back(data);
    return Deliver(site, site_);
  }

  absl::Status AwaitReceive() override {
    std::unique_lock lock(network_->mutex);
    Network::Link& link = End(site_).links[sources_.front()];
    sources_.pop_front();
    absl::Status status = Await(lock, [&] { return link.unawaited > 0; });
    --link.unawaited;
    return status;
  }

  absl::Status AwaitSends() override {
    std::unique_lock lock(network_->mutex);
    return Await(lock, [&] { return End(site_).sends_in_flight == 0; });
  }

  void Abort() override {
    const std::lock_guard lock(network_->mutex);
    End(site_).aborted = true;
    End(site_).changed.notify_all();
  }

 private:
  Network::End& End(int site) { return network_->ends.at(site); }

  absl::Status Health() {
    return End(site_).aborted ? absl::AbortedError("Aborted") : absl::OkStatus();
  }

  absl::Status Await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done) {
    End(site_).changed.wait(lock, [&] { return End(site_).aborted || done(); });
    return Health();
  }

  absl::Status Deliver(int from, int to) {
    Network::Link& link = End(to).links[from];
    if (!link.sends.empty() && !link.receives.empty() && !End(from).aborted && !End(to).aborted) {
      Expect(link.sends.front().size() == link.receives.front().size(), "messages of equal size");
      std::ranges::copy(link.sends.front(), link.receives.front().begin());
      link.sends.pop_front();
      link.receives.pop_front();
      ++link.unawaited;
      End(to).changed.notify_all();
      if (--End(from).sends_in_flight == 0) End(from).changed.notify_all();
    }
    return Health();
  }

  std::shared_ptr<Network> network_;
  int site_;
  Traffic unread_;
  Traffic& traffic_;
  std::deque<int> sources_;
};

}  // namespace

std::unique_ptr<Transport> MemoryNetworks::Join(const Site& site, Traffic* traffic) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Network>& network = networks_[site.directory];
  if (!network) network = std::make_shared<Network>(site.count);
  return std::make_unique<MemoryTransport>(network, site.index, traffic);
}

}  // namespace hvd
