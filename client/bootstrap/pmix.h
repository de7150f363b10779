// PMIx, through which Open MPI 5, Cray's PALS and others tell what their variables do not.
#ifndef HVD_CLIENT_BOOTSTRAP_PMIX_H_
#define HVD_CLIENT_BOOTSTRAP_PMIX_H_

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace hvd {

// A connection to the launcher's server, by way of the launcher's own libpmix. The library counts
// its users, so this leaves a program's MPI alone.
class Pmix {
 public:
  // Null if the process has no such server, or the library can't be found.
  static std::unique_ptr<Pmix> Connect();
  Pmix(const Pmix&) = delete;
  Pmix& operator=(const Pmix&) = delete;
  ~Pmix();

  // Each is 0 or empty if the launcher does not say.
  int JobSize() const { return Count("pmix.job.size"); }
  int LocalSize() const { return Count("pmix.local.size"); }
  std::string HostOfRankZero() const;
  // The first `proposal` that any rank of the job has made. Not every launcher keeps them.
  std::optional<std::string> Agree(std::string proposal) const;

  struct Process {
    std::array<char, 256> job{};
    uint32_t rank = 0;
  };

 private:
  Pmix(void* library, const Process& self) : library_(library), self_(self) {}
  int Count(const char* key) const;

  void* const library_;
  const Process self_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_PMIX_H_
