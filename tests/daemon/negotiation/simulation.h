// An elastic job in simulated time: the real negotiators, membership and encoding, joined by links
// that delay, among hosts that die, pause, are cut off and are added.
#ifndef HVD_TESTS_DAEMON_NEGOTIATION_SIMULATION_H_
#define HVD_TESTS_DAEMON_NEGOTIATION_SIMULATION_H_

#include <cstdint>
#include <string>

namespace hvd {

struct SimulationResult {
  std::string violation;  // The first broken promise, or empty.
  int generations = 0, faults = 0;
  int64_t completed = 0, refused = 0, fused = 0, carried = 0;
};

SimulationResult Simulate(uint64_t seed);

}  // namespace hvd

#endif  // HVD_TESTS_DAEMON_NEGOTIATION_SIMULATION_H_
