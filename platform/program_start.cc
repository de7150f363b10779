// Makes a program's constructors run under every glibc. Before 2.34, __libc_start_main() left them
// to a function that the program passed in, and the start-up code of later versions passes none.
#include <span>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names.
extern "C" {

using StartFunction = void (*)(int, char**, char**);
extern StartFunction __init_array_start[], __init_array_end[];

int __real___libc_start_main(void* main, int argc, char** argv, StartFunction construct,
                             void* destroy, void* unload, void* stack_end);

int __wrap___libc_start_main(void* main, int argc, char** argv, StartFunction /*none*/,
                             void* destroy, void* unload, void* stack_end) {
  const StartFunction construct = [](int count, char** words, char** environment) {
    for (const StartFunction each : std::span(__init_array_start, __init_array_end)) {
      each(count, words, environment);
    }
  };
  return __real___libc_start_main(main, argc, argv, construct, destroy, unload, stack_end);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
