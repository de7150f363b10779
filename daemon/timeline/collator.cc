#include "daemon/timeline/collator.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace hvd {
namespace {

std::string RowName(const OpTimes& times) {
  const bool has_kind = !absl::StartsWith(times.name, "noname.");
  std::string name = has_kind ? times.name : absl::StrCat(NameOf(times.kind), ".", times.name);
  if (times.set != kGlobalSet) absl::StrAppend(&name, " (process set ", times.set, ")");
  return name;
}

}  // namespace

void Collator::AddExchange(const Batch& batch, int64_t begun, int64_t sending, int64_t done) {
  for (const Item& item : batch.items) {
    Add(kExchanger, {.set = item.request->set,
                     .name = item.request->name,
                     .submitted = begun,
                     .scheduled = sending,
                     .finished = done});
  }
}

std::vector<TimelineRecord> Collator::Take(int64_t overdue) {
  std::vector<Report> reports = std::exchange(reports_, {});
  std::ranges::sort(reports, {}, [](const Report& report) {
    return std::tie(report.times.set, report.times.name, report.times.submitted);
  });
  std::vector<TimelineRecord> records;
  for (auto first = reports.begin(), end = first; first != reports.end(); first = end) {
    int64_t first_finished = std::numeric_limits<int64_t>::max();
    int ranks = 0, members = 1;
    for (; end != reports.end() && end->times.submitted <= first_finished &&
           end->times.set == first->times.set && end->times.name == first->times.name;
         ++end) {
      first_finished = std::min(first_finished, end->times.finished);
      if (end->rank == kExchanger) continue;
      ++ranks;
      members = end->times.members_here;
    }
    if (ranks < members && first_finished >= overdue) {
      std::move(first, end, std::back_inserter(reports_));
    } else if (ranks > 0) {
      records.push_back(Join({first, end}));
    }
  }
  std::ranges::stable_sort(records, {}, &TimelineRecord::scheduled);
  return records;
}

TimelineRecord Collator::Join(std::span<const Report> use) const {
  const OpTimes* exchange = nullptr;
  const OpTimes* any = nullptr;
  TimelineRecord record{.host = host_, .scheduled = std::numeric_limits<int64_t>::max()};
  int64_t all_begun = 0, all_finished = 0;
  for (const auto& [rank, times] : use) {
    if (rank == kExchanger) {
      exchange = &times;
      continue;
    }
    any = &times;
    record.ready.push_back({rank, times.submitted});
    record.scheduled = std::min(record.scheduled, times.scheduled);
    all_begun = std::max(all_begun, times.scheduled);
    all_finished = std::max(all_finished, times.finished);
  }
  record.name = RowName(*any);
  record.kind = any->kind;
  record.tensor_count = any->tensor_count;
  record.first_tensor = any->first_tensor;
  record.starts_batch = any->starts_batch;

  using enum Activity::Type;
  if (any->refused) return record;
  if (any->on_device) {
    record.activities = {{kGpu, all_finished}};
  } else if (any->came_as_cargo) {
    record.activities = {{kAgents, all_finished}};
  } else if (exchange) {
    record.activities = {{kQueue, exchange->submitted},
                         {kCopyIn, exchange->scheduled},
                         {back_end_, exchange->finished},
                         {kCopyOut, all_finished}};
  } else {
    record.activities = {{kQueue, all_begun}, {kSharedMemory, all_finished}};
  }
  return record;
}

}  // namespace hvd
