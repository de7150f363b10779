// Brings hvdrun's standard input to this host's readers: the chosen rank, and debuggers. Each asks
// for one piece at a time, so nothing piles up on the way.
//
// A debugger (horovod/common/debugger.py) connects to a socket and sends its worker's id, and later
// a packet for each line that it wants. Each answer is ">" and the text.
#ifndef HVD_LAUNCHER_SUPERVISOR_INPUTS_H_
#define HVD_LAUNCHER_SUPERVISOR_INPUTS_H_

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "platform/event_loop.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

class Inputs {
 public:
  using Request = wire::Event::Request;
  using Sender = std::function<void(const Request&)>;

  Inputs(EventLoop& loop, Sender send) : loop_(loop), send_(std::move(send)) {}

  absl::Status ListenForDebuggers(const std::string& name);
  // Returns the end that is to be the worker's standard input.
  absl::StatusOr<Fd> OpenStandardInput(int64_t worker);
  void Deliver(const wire::Order::Input& input);

 private:
  struct Debugger {
    Fd socket;
    std::optional<EventLoop::Watch> watch;
    std::optional<int64_t> worker;
  };

  void Accept();
  void Hear(int64_t number);
  void Feed();
  void Ask(int64_t worker, int64_t debugger, Request::Wish wish) const;

  EventLoop& loop_;
  const Sender send_;

  Fd listener_;
  std::optional<EventLoop::Watch> listener_watch_;
  std::map<int64_t, Debugger> debuggers_;
  int64_t debuggers_so_far_ = 0;

  int64_t chosen_worker_ = 0;
  Fd pipe_;
  std::optional<EventLoop::Watch> room_watch_;  // While there is something unwritten.
  std::string unwritten_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_INPUTS_H_
