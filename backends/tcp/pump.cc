#include "backends/tcp/pump.h"

#include <algorithm>

#include "platform/event_loop.h"

namespace hvd {

void Pump::Add(const Order& order) {
  Connection& connection = *order.connection;
  if (!std::exchange(connection.active, true)) active_.push_back(&connection);
  if (order.send.rest.empty()) return connection.receives.pieces.push_back(order.receive);
  connection.sends.pieces.push_back(order.send);
  TrySend(connection);
}

void Pump::Post(const Order& order) {
  {
    const std::lock_guard lock(mutex_);
    posted_.push_back(order);
    has_posted_ = true;
  }
  Wake();
}

void Pump::Wake() {
  if (asleep_.load() && asleep_.exchange(false)) RaiseSignal(signal_.get());
}

void Pump::RunUntil(absl::FunctionRef<bool()> done) {
  while (!done()) {
    // Even while receives succeed, a send that was held up must go on as soon as it can.
    Poll(/*sleep=*/false);
    const bool took = TakePosted();
    if (Advance() || took) {
      spinner_.EndWait();
    } else if (!spinner_.Spin()) {
      asleep_ = true;
      if (!done() && !has_posted_) Poll(/*sleep=*/true);
      asleep_ = false;
    }
  }
  spinner_.EndWait();
}

bool Pump::TakePosted() {
  if (!has_posted_) return false;
  std::unique_lock lock(mutex_);
  const std::vector<Order> orders = std::exchange(posted_, {});
  has_posted_ = false;
  lock.unlock();
  for (const Order& order : orders) Add(order);
  return true;
}

// Receives one piece at a time, so that the caller can add it while it is still in the cache.
bool Pump::Advance() {
  bool moved = false;
  for (Connection* connection : active_) {
    while (TrySend(*connection)) moved = true;
    moved |= TryReceive(*connection);
  }
  std::erase_if(active_, [](Connection* it) {
    it->active = !it->broken && !(it->sends.pieces.empty() && it->receives.pieces.empty());
    return !it->active;
  });
  return moved;
}

bool Pump::TrySend(Connection& connection) {
  auto& queue = connection.sends;
  if (connection.broken || queue.pieces.empty() || queue.awaited != 0) return false;
  const size_t before = queue.pieces.front().rest.size();
  return NoteAttempt(connection, queue, connection.stream.Write(queue.pieces.front().rest)) ||
         queue.pieces.front().rest.size() < before;
}

bool Pump::TryReceive(Connection& connection) {
  auto& queue = connection.receives;
  if (connection.broken || queue.pieces.empty() || queue.awaited != 0) return false;
  const size_t before = queue.pieces.front().rest.size();
  return NoteAttempt(connection, queue, connection.stream.Read(queue.pieces.front().rest)) ||
         queue.pieces.front().rest.size() < before;
}

// Returns whether the first piece has finished.
template <typename Byte>
bool Pump::NoteAttempt(Connection& connection, Connection::Queue<Byte>& queue,
                       const absl::StatusOr<TcpStream::Events>& result) {
  if (!result.ok()) {
    connection.broken = true;
    events_.on_broken(connection.site, result.status());
    return false;
  }
  queue.awaited = *result;
  if (queue.awaited != 0) return false;
  if (queue.pieces.front().unfinished->fetch_sub(1) == 1) events_.on_finished();
  queue.pieces.pop_front();
  return true;
}

void Pump::Poll(bool sleep) {
  polled_.clear();
  bool awaits = false;
  for (Connection* it : active_) {
    const auto events = static_cast<TcpStream::Events>(it->sends.awaited | it->receives.awaited);
    if (it->receives.awaited != 0) it->stream.WakeAfter(it->receives.pieces.front().rest.size());
    // poll() skips a negative descriptor.
    polled_.push_back({.fd = events == 0 ? -1 : it->stream.fd(), .events = events});
    awaits |= events != 0;
  }
  if (!sleep && !awaits) return;
  if (sleep) polled_.push_back({.fd = signal_.get(), .events = POLLIN});
  if (poll(polled_.data(), polled_.size(), sleep ? -1 : 0) <= 0) return;

  if (sleep && polled_.back().revents != 0) ClearSignal(signal_.get());
  for (size_t i = 0; i < active_.size(); ++i) {
    // An error shows in the next attempt.
    const int ready = polled_[i].revents & (POLLERR | POLLHUP) ? ~0 : polled_[i].revents;
    if (active_[i]->sends.awaited & ready) active_[i]->sends.awaited = 0;
    if (active_[i]->receives.awaited & ready) active_[i]->receives.awaited = 0;
  }
}

}  // namespace hvd
