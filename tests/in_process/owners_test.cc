// The checks of which thread owns what, which only the sanitizer builds have.
#include <sys/wait.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "platform/checked_mutex.h"
#include "platform/event_loop.h"

namespace hvd {
namespace {

// Runs `body` in a child process.
bool Aborts(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    std::signal(SIGABRT, SIG_DFL);
    body();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  REQUIRE((status == 0 || WTERMSIG(status) == SIGABRT));
  return status != 0;
}

// The two threads do not race, so TSan alone would see nothing wrong.
void OnAnotherThread(const std::function<void()>& body) { std::thread(body).join(); }

TEST_CASE("the sanitizer builds check owners") {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  CHECK(kCheckThreadOwners);
#else
  CHECK(!kCheckThreadOwners);
#endif
}

TEST_CASE("another thread may post to an event loop, but not run it") {
  EventLoop loop;
  CHECK(!Aborts([&] {
    OnAnotherThread([&] { loop.Post([&] { loop.owner().Check(); }); });
    loop.RunOnce(0);
  }));
  CHECK(Aborts([&] { OnAnotherThread([&] { loop.RunOnce(0); }); }) == kCheckThreadOwners);
}

TEST_CASE("another thread may take over only state that has been released") {
  ThreadOwner owner;
  owner.Check();
  const auto take_over = [&] { OnAnotherThread([&] { owner.Check(); }); };
  CHECK(Aborts(take_over) == kCheckThreadOwners);
  owner.Release();
  CHECK(!Aborts(take_over));
}

TEST_CASE("only the holder of a lock passes its check") {
  CheckedMutex mutex;
  const auto check = [&] { mutex.CheckHeld(); };
  {
    const std::lock_guard lock(mutex);
    CHECK(!Aborts(check));
    CHECK(Aborts([&] { OnAnotherThread(check); }) == kCheckThreadOwners);
  }
  CHECK(Aborts(check) == kCheckThreadOwners);
}

}  // namespace
}  // namespace hvd
