// The fuzz targets: one for each of hvd's own parsers. See tools/fuzz.py.
#ifndef HVD_TESTS_FUZZ_TARGETS_H_
#define HVD_TESTS_FUZZ_TARGETS_H_

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace hvd::fuzz {

struct Target {
  std::string name;
  // Aborts if a property does not hold. Returns whether the parser accepted the input.
  bool (*check)(absl::string_view input);
  // Inputs that the parser accepts. Code makes them, so they follow changes to the encoding.
  std::vector<std::string> seeds;
};

Target RankRecords();
Target AgentRecords();
Target Handshakes();
Target AgentMessages();
Target Negotiation();
Target Frames();
Target Ring();
Target SupervisorFrames();
Target HostLists();
Target SchedulerHosts();

inline std::vector<Target> AllTargets() {
  return {RankRecords(), AgentRecords(), Handshakes(),       AgentMessages(), Negotiation(),
          Frames(),      Ring(),         SupervisorFrames(), HostLists(),     SchedulerHosts()};
}

inline void Require(bool condition, const char* property) {
  if (condition) return;
  std::fprintf(stderr, "ERROR: this property does not hold: %s\n", property);
  std::abort();
}

// Removes the first byte of `input`, and returns its value. 0 if there is none.
inline uint8_t TakeByte(absl::string_view& input) {
  if (input.empty()) return 0;
  const auto byte = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return byte;
}

}  // namespace hvd::fuzz

#endif  // HVD_TESTS_FUZZ_TARGETS_H_
