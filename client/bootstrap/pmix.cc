#include "client/bootstrap/pmix.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "platform/settings.h"

namespace hvd {
namespace {

// These layouts and numbers are those of pmix_common.h, which has kept them since version 2.
constexpr char kPmixLibrary[] = "libpmix.so.2";
constexpr uint16_t kPmixString = 3, kPmixUint32 = 14;
constexpr uint32_t kWholeJob = UINT32_MAX - 1;

using PmixKey = std::array<char, 512>;
struct PmixValue {
  uint16_t type = 0;
  union {
    std::array<char, 24> largest{};
    char* text;
    uint32_t number;
  };
};
struct PmixInfo {
  PmixKey key{};
  uint32_t flags = 0;
  PmixValue value;
};
struct PmixPublished {
  Pmix::Process publisher;
  PmixKey key{};
  PmixValue value;
};

template <typename... Arguments>
bool CallPmix(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr && function(arguments...) == 0;
}

std::string TakeText(PmixValue& value) {
  if (value.type != kPmixString || value.text == nullptr) return "";
  std::string text = value.text;
  std::free(value.text);
  return text;
}

PmixValue GetValue(void* library, Pmix::Process about, uint32_t rank, const char* key) {
  about.rank = rank;
  PmixValue* answer = nullptr;
  if (!CallPmix(library, "PMIx_Get", &about, key, nullptr, size_t{0}, &answer)) return {};
  const PmixValue value = *answer;
  std::free(answer);
  return value;
}

pid_t ParentOfProcess(pid_t pid) {
  const std::pair<std::string, std::string> status =
      absl::StrSplit(ReadFile(absl::StrCat("/proc/", pid, "/status")).value_or(""), "\nPPid:");
  return absl::SimpleAtoi(status.second.substr(0, status.second.find('\n')), &pid) ? pid : 0;
}

// The one that this process or its launcher has loaded, which is seldom on the loader's path.
std::string PmixLibraryPath() {
  for (pid_t pid = getpid(); pid > 0; pid = ParentOfProcess(pid)) {
    const std::string maps = ReadFile(absl::StrCat("/proc/", pid, "/maps")).value_or("");
    const size_t name = maps.find(absl::StrCat("/", kPmixLibrary));
    if (name == maps.npos) continue;
    const size_t start = maps.find('/', maps.rfind('\n', name) + 1);
    std::string path = maps.substr(start, maps.find('\n', name) - start);
    if (access(path.c_str(), R_OK) == 0) return path;  // Not so from within a container.
  }
  return kPmixLibrary;
}

// Before version 5, a process that has once let go of its last connection gets no more answers, nor
// does its MPI. The launcher fails a job whose ranks exit without letting go.
struct LastConnection {
  ~LastConnection() {
    if (holder == getpid()) CallPmix(library, "PMIx_Finalize", nullptr, size_t{0});
  }
  pid_t holder = 0;
  void* library = nullptr;
} last_connection;

}  // namespace

std::unique_ptr<Pmix> Pmix::Connect() {
  if (Setting("PMIX_RANK").empty()) return nullptr;
  void* library = dlopen(PmixLibraryPath().c_str(), RTLD_NOW | RTLD_NODELETE);
  Process self;
  if (library == nullptr || !CallPmix(library, "PMIx_Init", &self, nullptr, size_t{0})) {
    return nullptr;
  }
  return std::unique_ptr<Pmix>(new Pmix(library, self));
}

Pmix::~Pmix() {
  const std::string version = Setting("PMIX_VERSION");
  int major = 0;
  const bool can_return =
      absl::SimpleAtoi(version.substr(0, version.find('.')), &major) && major >= 5;
  if (can_return || last_connection.holder != 0) {
    CallPmix(library_, "PMIx_Finalize", nullptr, size_t{0});
  } else {
    last_connection.holder = getpid();
    last_connection.library = library_;
  }
}

int Pmix::Count(const char* key) const {
  const PmixValue value = GetValue(library_, self_, kWholeJob, key);
  return value.type == kPmixUint32 ? static_cast<int>(value.number) : 0;
}

std::string Pmix::HostOfRankZero() const {
  PmixValue value = GetValue(library_, self_, 0, "pmix.hname");
  return TakeText(value);
}

std::optional<std::string> Pmix::Agree(std::string proposal) const {
  PmixInfo mine;
  absl::StrCat("hvd.", self_.job.data()).copy(mine.key.data(), mine.key.size() - 1);
  mine.value.type = kPmixString;
  mine.value.text = proposal.data();
  const auto look_up = [&]() -> std::optional<std::string> {
    PmixPublished first{.key = mine.key};
    if (!CallPmix(library_, "PMIx_Lookup", &first, size_t{1}, nullptr, size_t{0})) return {};
    return TakeText(first.value);
  };
  if (std::optional<std::string> known = look_up()) return known;
  CallPmix(library_, "PMIx_Publish", &mine, size_t{1});  // Another rank may have been quicker.
  return look_up();
}

}  // namespace hvd
