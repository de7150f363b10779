#include "backends/fabric/library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <mutex>

#include "absl/strings/str_cat.h"

namespace hvd::fabric {
namespace {

// Distributions link libfabric to the PSM libraries, whose constructors take over these signals and
// turn them into exit(1). The agent must go on ignoring SIGTERM, and a crash must look like one.
void* OpenKeepingSignalHandlers(const std::string& path) {
  constexpr std::array kTaken = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
  static std::mutex process_wide;
  const std::lock_guard lock(process_wide);
  std::array<struct sigaction, kTaken.size()> before{};
  for (size_t i = 0; i < kTaken.size(); ++i) sigaction(kTaken[i], nullptr, &before[i]);
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  for (size_t i = 0; i < kTaken.size(); ++i) sigaction(kTaken[i], &before[i], nullptr);
  return handle;
}

}  // namespace

absl::StatusOr<Library> Library::Load(const std::string& path) {
  void* handle = OpenKeepingSignalHandlers(path);
  if (handle == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("libfabric can't be loaded (", dlerror(),
                                                      "). Install it, or set HVD_FABRIC_LIBRARY"));
  }
  Library library;
  const auto find = [handle]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    return function != nullptr;
  };
  if (!find(library.version, "fi_version") || !find(library.getinfo, "fi_getinfo") ||
      !find(library.dupinfo, "fi_dupinfo") || !find(library.freeinfo, "fi_freeinfo") ||
      !find(library.fabric, "fi_fabric") || !find(library.strerror, "fi_strerror")) {
    return absl::FailedPreconditionError(absl::StrCat(path, " is not libfabric"));
  }
  if (library.version() < kApiVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("libfabric ", library.Version(), " is too old: hvd needs ",
                     FI_MAJOR(kApiVersion), ".", FI_MINOR(kApiVersion), " or later"));
  }
  return library;
}

std::string Library::Version() const {
  return absl::StrCat(FI_MAJOR(version()), ".", FI_MINOR(version()));
}

std::string Library::Explain(const std::string& action, int64_t result) const {
  return absl::StrCat(action, ": ", strerror(static_cast<int>(std::abs(result))));
}

}  // namespace hvd::fabric
