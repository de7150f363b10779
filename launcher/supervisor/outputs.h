// The pipes and terminals that a host's processes write to, relayed to hvdrun.
#ifndef HVD_LAUNCHER_SUPERVISOR_OUTPUTS_H_
#define HVD_LAUNCHER_SUPERVISOR_OUTPUTS_H_

#include <functional>
#include <list>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "platform/event_loop.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

class Outputs {
 public:
  using Stream = wire::Event::Output::Stream;
  using Sender = std::function<void(const wire::Event&)>;

  Outputs(EventLoop& loop, Sender send) : loop_(loop), send_(std::move(send)) {}

  // Returns the end to write to: a terminal of that size, or else a pipe.
  absl::StatusOr<Fd> Open(int64_t worker, Stream stream, const wire::WindowSize* window = nullptr);
  void Resize(const wire::WindowSize& window) const;
  // Relays only what has been written by now, since a child of a writer may go on writing.
  void Drain();
  // Sends a line as if the worker had written it to standard error.
  void Say(int64_t worker, absl::string_view line) const;

 private:
  struct Output {
    int64_t worker;
    Stream stream;
    Fd reader;
    std::optional<EventLoop::Watch> watch;
    std::string unfinished_line;  // Only for the agent, whose output hvdrun prints as it comes.
  };

  // Returns how much it read.
  size_t Relay(Output& output);
  void Send(int64_t worker, Stream stream, const std::string& text) const;

  EventLoop& loop_;
  const Sender send_;
  std::list<Output> outputs_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_OUTPUTS_H_
