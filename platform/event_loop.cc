#include "platform/event_loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

namespace hvd {

Fd MakeSignal() { return Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)); }

void RaiseSignal(int fd) { eventfd_write(fd, 1); }

void ClearSignal(int fd) {
  eventfd_t ignored = 0;
  eventfd_read(fd, &ignored);
}

EventLoop::Watch::Watch(EventLoop& loop, int fd, std::function<void()> on_ready)
    : loop_(loop), fd_(fd), id_(loop.next_id_++) {
  loop_.owner_.Check();
  loop_.callbacks_[id_] = std::make_shared<std::function<void()>>(std::move(on_ready));
  epoll_event event{.events = EPOLLIN, .data = {.u64 = id_}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd_, &event);
}

EventLoop::Watch::~Watch() {
  loop_.owner_.Check();
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.callbacks_.erase(id_);
}

void EventLoop::Watch::WantWritable(bool wanted) {
  loop_.owner_.Check();
  if (std::exchange(writable_, wanted) == wanted) return;
  epoll_event event{.events = wanted ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.u64 = id_}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

EventLoop::EventLoop()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)),
      posted_signal_(MakeSignal()),
      posted_watch_(*this, posted_signal_.get(), [this] { RunPosted(); }) {}

void EventLoop::Post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    posted_.push_back(std::move(task));
  }
  RaiseSignal(posted_signal_.get());
}

void EventLoop::RunOnce(int timeout_ms) {
  owner_.Check();
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  for (int i = 0; i < count; ++i) {
    const auto found = callbacks_.find(uint64_t{events[i].data.u64});
    if (found == callbacks_.end()) continue;
    const auto callback = found->second;  // A copy: the callback may destroy its own Watch.
    (*callback)();
  }
}

void EventLoop::RunPosted() {
  ClearSignal(posted_signal_.get());
  std::vector<std::function<void()>> tasks;
  {
    const std::lock_guard lock(mutex_);
    tasks.swap(posted_);
  }
  for (const auto& task : tasks) task();
}

}  // namespace hvd
