#ifndef HVD_DAEMON_TIMELINE_CLOCK_OFFSET_H_
#define HVD_DAEMON_TIMELINE_CLOCK_OFFSET_H_

#include <cstdint>
#include <optional>

namespace hvd {

// How far another host's clock is ahead of this one's, estimated by asking it for the time.
//
// The other host read its clock at some moment of the round trip, so assuming the middle is wrong
// by at most half the trip. The answer with the smallest such error is kept. Clocks drift apart, so
// an answer's error grows with its age.
class ClockOffset {
 public:
  // `asked` and `answered` are on this host's clock.
  void Add(int64_t asked, int64_t theirs, int64_t answered) {
    const int64_t error = (answered - asked) / 2;
    if (best_ && error > best_->error + (answered - best_->time) / kDriftOneIn) return;
    best_ = {answered, theirs - (asked + error), error};
  }

  bool known() const { return best_.has_value(); }
  int64_t offset() const { return best_ ? best_->offset : 0; }

 private:
  static constexpr int64_t kDriftOneIn = 10'000;  // Two quartz clocks, each 50 ppm off.

  struct Answer {
    int64_t time, offset, error;
  };
  std::optional<Answer> best_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_CLOCK_OFFSET_H_
