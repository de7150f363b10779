// Finds the host behind failures that repeat although every host still reaches the rendezvous, as
// when a firewall keeps other hosts from connecting to one. Without it, such a job would reset for
// ever.
#ifndef HVD_RENDEZVOUS_SUSPICIONS_H_
#define HVD_RENDEZVOUS_SUSPICIONS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "rendezvous/messages.h"

namespace hvd::rendezvous {

class Suspicions {
 public:
  static constexpr int kFailuresInARow = 3;
  static constexpr int kFailuresWithoutSuspect = 10;
  // A generation that has run for this long shows that its hosts work together.
  static constexpr auto kHealthyAge = std::chrono::minutes(2);

  // `report` has a failure, and comes from the agent on `host`. `age` is that of its generation.
  void Hear(const std::string& host, const Report& report, Clock::duration age);
  // The host that the failures have in common, once enough generations have failed in a row.
  std::optional<Failure> Verdict(const Generation& latest) const;
  // Whether many generations in a row have failed with nothing that points at any host.
  bool IsHopeless() const;

 private:
  struct Record {
    std::set<int64_t> generations;  // Those whose failure involved this host.
    std::set<std::string> cut_from;
    bool failed_to_open = false, failed_to_accept = false;
    bool has_opened = false, has_accepted = false;
  };

  int64_t generation_ = 0;
  int failures_ = 0;
  std::map<std::string, Record> records_;  // By host.
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_SUSPICIONS_H_
