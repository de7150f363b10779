// Takes the notes that workers send to hvdrun (horovod/common/supervisor.py), and answers them.
//
// A note is one connection with one packet: the worker's id, the kind's name and the text, with a
// space between them. The answer is ">" and the variables that the worker is to set, each as
// NAME=value and a NUL. A spare gets its answer once it has a rank.
#ifndef HVD_LAUNCHER_SUPERVISOR_NOTES_H_
#define HVD_LAUNCHER_SUPERVISOR_NOTES_H_

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "platform/event_loop.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

class Notes {
 public:
  using Answer = std::vector<std::string>;
  using Handler = std::function<Answer(const wire::Note&)>;

  Notes(EventLoop& loop, Handler handle) : loop_(loop), handle_(std::move(handle)) {}

  absl::Status Listen(const std::string& name);
  // Answers the spare's note, whether that has come or is yet to.
  void Seat(int64_t worker, Answer variables);

 private:
  struct Caller {
    Fd socket;
    std::optional<EventLoop::Watch> watch;
    std::optional<int64_t> spare;
  };
  using Callers = std::list<Caller>;

  void Accept();
  void Hear(Callers::iterator caller);
  void Reply(Callers::iterator caller, const Answer& answer);

  EventLoop& loop_;
  const Handler handle_;
  Fd listener_;
  std::optional<EventLoop::Watch> listener_watch_;
  Callers callers_;
  // Kept, because a worker may be a script that runs several programs.
  std::map<int64_t, Answer> seats_;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_NOTES_H_
