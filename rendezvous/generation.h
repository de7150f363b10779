// A job's membership at one time.
#ifndef HVD_RENDEZVOUS_GENERATION_H_
#define HVD_RENDEZVOUS_GENERATION_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace hvd {

using Variables = std::map<std::string, std::string>;

// An agent gets only an excerpt (excerpt.h). There, every host has its ranks, but only the agent's
// own has its workers, and only those of tree_shape.h their address. The other names may be empty.
struct Host {
  std::string name;
  std::string address;  // Numeric. Where its agent listens for other agents.
  int port = 0;
  // A worker is a process, and keeps its id across generations. Ranks follow the order of the ids.
  std::vector<int64_t> workers;
  std::vector<int> ranks;  // Of those workers. Ascending, but not always consecutive.
};

struct Generation {
  int64_t number = 0;       // From 1.
  std::string nonce;        // Random, so that a proof made for one generation fits no other.
  std::vector<Host> hosts;  // In the order of their lowest ranks.
  Variables settings;       // Rank 0's, which hold for all.
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_GENERATION_H_
