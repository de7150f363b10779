// Shares out hvdrun's standard input. Ranks at a breakpoint take turns, and while there is none,
// the chosen rank gets it. Nothing is read unless one of them asks.
#ifndef HVD_LAUNCHER_JOB_KEYBOARD_H_
#define HVD_LAUNCHER_JOB_KEYBOARD_H_

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "platform/event_loop.h"
#include "proto/supervisor.pb.h"

namespace hvd::launcher {

class Keyboard {
 public:
  using Sender = std::function<void(const wire::Order::Input&)>;

  Keyboard(EventLoop& loop, Sender send) : loop_(loop), send_(std::move(send)) {}

  void Handle(const wire::Event::Request& request);
  // Forgets the workers that have ended, and answers what it can. Call it after each event.
  void Poll(const std::function<bool(int64_t worker)>& has_ended);

  // The worker whose debugger has the turn.
  std::optional<int64_t> debugged() const;
  // That one, or else the chosen rank.
  std::optional<int64_t> holder() const;

 private:
  struct Reader {
    wire::Reader id;
    bool has_turn = false;
    bool wants_text = false;
  };

  // Empty at the end of the input, and nothing if the user has yet to type it.
  std::optional<std::string> Take(bool one_line);
  void Answer(const Reader& reader, const std::string& text) const;

  EventLoop& loop_;
  const Sender send_;
  std::deque<Reader> debuggers_;
  std::optional<Reader> chosen_;
  std::string unread_;
  bool input_ended_ = false;
  std::optional<EventLoop::Watch> watch_;  // Only wakes the loop.
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_KEYBOARD_H_
