// Finds the host behind failures that repeat although every host still reaches the rendezvous, as
// when the link between two of them is cut. Without it, such a job would reset for ever.
#ifndef HVD_RENDEZVOUS_SUSPICIONS_H_
#define HVD_RENDEZVOUS_SUSPICIONS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "rendezvous/messages.h"

namespace hvd::rendezvous {

class Suspicions {
 public:
  static constexpr int kFailuresInARow = 3;
  // A generation that has run for this long shows that its hosts work together.
  static constexpr auto kHealthyAge = std::chrono::minutes(2);

  // Each agent's word on why its generation failed. The first host in it is the one that it blames.
  void Hear(int64_t generation, const std::string& cause, Clock::duration age);
  // The host that was blamed most, once enough generations have failed.
  std::optional<std::string> Culprit() const;

 private:
  int64_t generation_ = 0;
  int failures_ = 0;
  std::map<std::string, int> votes_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_SUSPICIONS_H_
