#ifndef HVD_BACKENDS_TCP_PUMP_H_
#define HVD_BACKENDS_TCP_PUMP_H_

#include <poll.h>

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/tcp/stream.h"
#include "platform/spinner.h"

namespace hvd {

// Moves the bytes of some connections, on the one thread that runs it.
class Pump {
 public:
  // A part of a message. `unfinished` counts the parts, and is lowered when this one has moved.
  template <typename Byte>
  struct Piece {
    std::span<Byte> rest;
    std::atomic<int>* unfinished = nullptr;
  };

  // Belongs to one pump, whose thread alone touches it.
  struct Connection {
    template <typename Byte>
    struct Queue {
      std::deque<Piece<Byte>> pieces;
      TcpStream::Events awaited = 0;  // What holds up the first piece.
    };

    int site = 0;
    TcpStream stream;
    Queue<const std::byte> sends;
    Queue<std::byte> receives;
    bool active = false;  // Whether it is in its pump's `active_`.
    bool broken = false;
  };

  // One of the two pieces is empty.
  struct Order {
    Connection* connection = nullptr;
    Piece<const std::byte> send;
    Piece<std::byte> receive;
  };

  // Both are called on the pump's thread. A broken connection's pieces never finish.
  struct Events {
    std::function<void()> on_finished;  // A count has reached zero.
    std::function<void(int site, absl::Status)> on_broken;
  };

  // `signal` is from MakeSignal().
  Pump(Fd signal, Events events) : signal_(std::move(signal)), events_(std::move(events)) {}

  // For the pump's thread. A send begins at once.
  void Add(const Order& order);
  // Whoever makes `done` true from another thread calls Wake() afterwards.
  void RunUntil(absl::FunctionRef<bool()> done);

  // For any thread.
  void Post(const Order& order);
  void Wake();

 private:
  bool TakePosted();
  bool Advance();
  bool TrySend(Connection& connection);
  bool TryReceive(Connection& connection);
  template <typename Byte>
  bool NoteAttempt(Connection& connection, Connection::Queue<Byte>& queue,
                   const absl::StatusOr<TcpStream::Events>& result);
  void Poll(bool sleep);

  const Fd signal_;
  const Events events_;
  std::vector<Connection*> active_;  // Those that may have pieces.
  std::vector<pollfd> polled_;
  Spinner spinner_;

  std::mutex mutex_;
  std::vector<Order> posted_;  // Guarded by mutex_.
  // A sleeper sets `asleep_` and then checks its conditions. A waker does the reverse.
  std::atomic<bool> has_posted_ = false;
  std::atomic<bool> asleep_ = false;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_TCP_PUMP_H_
