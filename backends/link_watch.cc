#include "backends/link_watch.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kPeriod{500};
// Longer than the agents' heartbeats take to notice silence, since they give the better cause.
constexpr int kSilencesForData = 2;
// Connecting also waits for the rendezvous.
constexpr int kSilencesToConnect = 4;

// A peer that is merely slow or stopped still has a kernel that answers.
bool IsUnanswered(int socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  return getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         (info.tcpi_retransmits > 0 || info.tcpi_probes > 1) &&
         info.tcpi_last_ack_recv >= kPeriod.count();
}

}  // namespace

LinkWatch::LinkWatch(std::chrono::milliseconds silence, std::function<void(int)> on_cut)
    : silence_(silence), thread_([this, on_cut = std::move(on_cut)](const std::stop_token& stop) {
        if (const std::optional<int> site = AwaitCut(stop)) on_cut(*site);
      }) {}

void LinkWatch::Connecting(int site) {
  const std::lock_guard lock(mutex_);
  links_[site] = {};
}

void LinkWatch::Connected(int site, int socket) {
  const std::lock_guard lock(mutex_);
  links_[site].sockets.push_back(socket);
  links_[site].unanswered = {};
}

std::optional<int> LinkWatch::AwaitCut(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, stop, kPeriod, [&] { return stop.stop_requested(); })) {
    for (auto& [site, link] : links_) {
      const bool connected = !link.sockets.empty();
      const bool answered = connected && std::ranges::none_of(link.sockets, IsUnanswered);
      link.unanswered = answered ? std::chrono::milliseconds(0) : link.unanswered + kPeriod;
      if (link.unanswered > silence_ * (connected ? kSilencesForData : kSilencesToConnect)) {
        return site;
      }
    }
  }
  return std::nullopt;
}

}  // namespace hvd
