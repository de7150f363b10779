// What a host has to tell about a collective. Times are nanoseconds on the clock of the first host.
#ifndef HVD_DAEMON_TIMELINE_RECORD_H_
#define HVD_DAEMON_TIMELINE_RECORD_H_

#include <cstdint>
#include <string>
#include <vector>

#include "proto/types.h"

namespace hvd {

struct Arrival {
  int32_t rank = 0;
  int64_t time = 0;
};

struct Activity {
  std::string name;  // Such as QUEUE or GLOO_ALLREDUCE.
  int64_t begin = 0;
  int64_t end = 0;
};

struct TimelineRecord {
  int32_t host = 0;
  std::string name;  // The user's. Any bytes.
  Kind kind = Kind::kAllreduce;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;        // Of a group: its first tensor's.
  int32_t tensor_count = 0;          // With none, there is no dtype or shape.
  std::vector<Arrival> arrivals;     // This host's ranks.
  int64_t scheduled = 0;             // The end of negotiation.
  bool starts_cycle = false;         // Whether it is the first of a round of the schedule.
  std::vector<Activity> activities;  // One after another.
  int64_t finished = 0;              // 0 if it was never carried out.
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_RECORD_H_
