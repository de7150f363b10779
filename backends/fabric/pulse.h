// Notices a peer that is gone. A datagram endpoint reports no broken connection, and a receive from
// a dead peer just stays posted. So peers send each other a beat in every period.
#ifndef HVD_BACKENDS_FABRIC_PULSE_H_
#define HVD_BACKENDS_FABRIC_PULSE_H_

#include <cstdint>

#include "absl/status/status.h"

namespace hvd::fabric {

// The counts are of pieces between the beat's sender and its receiver.
struct Beat {
  uint64_t sends_started = 0;
  uint64_t receives_started = 0;
  uint64_t is_farewell = 0;
};

// What is known of one peer's health. Pure, and counted in periods, so that a pause of this process
// is nobody's silence.
class Pulse {
 public:
  static constexpr int kPeriodsPerSilence = 4;

  void OnBeat(const Beat& beat) {
    last_ = beat;
    silent_ = 0;
  }
  // Only a received piece shows that the peer lives: a send may finish in a local buffer.
  void OnPiece(bool received) {
    overdue_ = 0;
    if (received) silent_ = 0;
  }

  // A peer that nobody waits for may be silent, since it may have left in good order. `overdue`
  // means that both ends have started a piece which has not finished.
  absl::Status OnPeriod(bool awaited, bool overdue, bool connected) {
    silent_ = awaited ? silent_ + 1 : 0;
    overdue_ = overdue ? overdue_ + 1 : 0;
    if (silent_ > kPeriodsPerSilence * (connected ? kSilencesForData : kSilencesToConnect)) {
      return absl::DeadlineExceededError("its messages get no answer");
    }
    if (overdue_ > kPeriodsPerSilence * kSilencesForLoss) {
      return absl::DeadlineExceededError("a message has been lost");
    }
    return absl::OkStatus();
  }

  const Beat& last_beat() const { return last_; }

 private:
  // Longer than the agents' heartbeats take to notice silence, since they give the better cause.
  static constexpr int kSilencesForData = 2;
  static constexpr int kSilencesToConnect = 4;
  // A provider may mend a broken connection without a word, and lose what was in flight. Beats then
  // go on. They also do so on a link that is merely overloaded, so this limit is long.
  static constexpr int kSilencesForLoss = 15;

  Beat last_;
  int silent_ = 0;
  int overdue_ = 0;
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_PULSE_H_
