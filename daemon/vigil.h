#ifndef HVD_DAEMON_VIGIL_H_
#define HVD_DAEMON_VIGIL_H_

#include <chrono>

namespace hvd {

// Says for how long the event loop polls instead of sleeping. Waking it costs more than a small
// collective between hosts, and such calls come in runs. Only work extends a vigil, so an idle or a
// stuck job keeps none.
class Vigil {
 public:
  void Extend() { stirred_ = Clock::now(); }
  // For when other threads need the processor more.
  void End() { stirred_ = {}; }

  // A rank that waits has no use for its processor, so the loop may poll for longer then.
  bool Lasts(bool a_rank_waits) const {
    return Clock::now() - stirred_ < (a_rank_waits ? kForAnAnswer : kForTheNextCall);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kForAnAnswer{200}, kForTheNextCall{40};

  Clock::time_point stirred_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_VIGIL_H_
