// Joins what a host's ranks and its exchanger each report of a collective into one record.
//
// Names come again, and a rank that has joined reports nothing, so reports can't be paired by
// counting. But all ranks submit a collective before any finishes it, and a rank submits the name
// again only after finishing. So reports belong to one use exactly if their times overlap.
#ifndef HVD_DAEMON_TIMELINE_COLLATOR_H_
#define HVD_DAEMON_TIMELINE_COLLATOR_H_

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/timeline/record.h"
#include "proto/records.h"

namespace hvd {

class Collator {
 public:
  // `back_end` is kGloo or kOneCcl.
  Collator(int host, Activity::Type back_end) : host_(host), back_end_(back_end) {}

  void Add(int rank, OpTimes times) { reports_.push_back({rank, std::move(times)}); }
  // The exchanger started on the batch at `begun`, and used the network from `sending` to `done`.
  void AddExchange(const Batch& batch, int64_t begun, int64_t sending, int64_t done);
  // Removes and returns the collectives that all local members have reported, and those that some
  // member finished before the time `overdue`.
  std::vector<TimelineRecord> Take(int64_t overdue);

 private:
  static constexpr int kExchanger = -1;
  struct Report {
    int rank;
    OpTimes times;
  };

  TimelineRecord Join(std::span<const Report> use) const;

  const int host_;
  const Activity::Type back_end_;
  std::vector<Report> reports_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TIMELINE_COLLATOR_H_
