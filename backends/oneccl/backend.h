// Collectives between hosts over Intel's oneCCL and libfabric.
//
// oneCCL can't abort a call, starts once in a process and reads its settings from the environment.
// So it runs in a child process, hvd-oneccl, which an abort simply ends. That costs one copy in and
// one out, and the agent depends on oneCCL neither to be built nor to run.
#ifndef HVD_BACKENDS_ONECCL_BACKEND_H_
#define HVD_BACKENDS_ONECCL_BACKEND_H_

#include <memory>
#include <string>

#include "backends/backend.h"

namespace hvd {

struct OneCclOptions {
  std::string worker;  // The path of hvd-oneccl.
  // The folder that holds lib/libccl.so.1. If empty, the folders above `worker` are searched, since
  // pip installs oneCCL there.
  std::string root;
  std::string address;  // Numeric. TCP uses the interface that has it.
};

// Says what is missing if oneCCL can't work here. `store` must outlive the back end, and a failure
// or an abort cancels it. One thread at a time calls the back end and all its groups.
absl::StatusOr<std::unique_ptr<Backend>> MakeOneCclBackend(const OneCclOptions& options,
                                                           KeyValueStore& store);

}  // namespace hvd

#endif  // HVD_BACKENDS_ONECCL_BACKEND_H_
