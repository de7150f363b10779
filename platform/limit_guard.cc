#include "platform/limit_guard.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <new>

#include "platform/fd.h"
#include "platform/resource_limits.h"

namespace hvd {
namespace {

// What gRPC and the event loop open before they can report an error.
constexpr int kDescriptorsToStart = 20;
// What glibc gives a thread when `ulimit -s` is unlimited, so every library copes with it.
constexpr size_t kThreadStackBytes = 2 << 20;

[[noreturn]] void ExitWith(const absl::Status& error) {
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name,
               std::string(error.message()).c_str());
  _exit(1);
}

// Composed by the first call, since a process that is out of memory can't compose it.
void BlameMemoryLimit(const char* event) {
  static const std::string& limits = *new std::string(LimitsBehind(ENOMEM) + "\n");
  if (!event) return;
  for (const absl::string_view part :
       {static_cast<const char*>(program_invocation_short_name), event, limits.c_str()}) {
    if (write(STDERR_FILENO, part.data(), part.size()) < 0) return;
  }
}

// By default each thread reserves 8 MiB of stack and a 64 MiB malloc arena, and uses little of it.
void SaveAddressSpace() {
  mallopt(M_ARENA_MAX, 1);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kThreadStackBytes);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

}  // namespace

void GuardAgainstLimits() {
  // A write beyond `ulimit -f` then fails with EFBIG. Unlike SIG_IGN, a handler is not passed on to
  // the programs that this one starts. A signal that is already ignored must stay so for them.
  if (std::signal(SIGXFSZ, [](int) {}) == SIG_IGN) std::signal(SIGXFSZ, SIG_IGN);

  if (!LimitsBehind(ENOMEM).empty()) {
    SaveAddressSpace();
    BlameMemoryLimit(nullptr);
    std::set_new_handler([] {
      BlameMemoryLimit(": out of memory");
      _exit(1);
    });
    // gRPC aborts without a word when malloc() fails.
    std::signal(SIGABRT, [](int number) {
      BlameMemoryLimit(": aborted, perhaps for lack of memory");
      std::signal(number, SIG_DFL);
      std::raise(number);
    });
  }
  if (const absl::Status spare = RequireSpareDescriptors(kDescriptorsToStart); !spare.ok()) {
    ExitWith(spare);
  }
}

}  // namespace hvd

// Takes the place of glibc's function for the program and all its libraries. Without one of its
// threads gRPC hangs in silence, and std::thread throws an exception that names no limit.
extern "C" __attribute__((visibility("default"))) int pthread_create(
    pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
    void* argument) noexcept {
  static const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const int error = create(thread, attributes, run, argument);
  if (error == EAGAIN) hvd::ExitWith(hvd::SystemError("can't start a thread", error));
  return error;
}
