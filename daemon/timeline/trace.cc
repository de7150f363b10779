#include "daemon/timeline/trace.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace hvd {
namespace {

std::string Quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string ActivityName(Activity::Type type, const std::string& kind) {
  constexpr std::array kNames = {
      "QUEUE", "MEMCPY_IN_FUSION_BUFFER",  "SHM_",          "AGENT_", "GLOO_",
      "CCL_",  "MEMCPY_OUT_FUSION_BUFFER", "ENQUEUE_ON_GPU"};
  const std::string name = kNames[static_cast<size_t>(type)];
  return name.back() == '_' ? name + kind : name;
}

}  // namespace

// One host's events for one name. Their times always advance, whatever the clocks did: Perfetto
// reorders events of equal time, and then pairs the wrong ones.
class Trace::Row {
 public:
  Row(std::string& text, std::string place, int64_t origin, int64_t& last_tick)
      : text_(text), place_(std::move(place)), origin_(origin), last_tick_(last_tick) {}

  void Begin(absl::string_view name, int64_t time) { Named("B", name, time, "}"); }
  void Mark(absl::string_view name, int64_t time) { Named("X", name, time, R"(,"dur":0})"); }
  void End(int64_t time, absl::string_view more = "") {
    absl::StrAppend(&text_, ",\n", R"({"ph":"E","ts":)", Advance(time), place_, more, "}");
  }
  void Cycle(int64_t time) { Named("i", "CYCLE_START", time, R"(,"s":"g"})"); }

 private:
  void Named(const char* phase, absl::string_view name, int64_t time, const char* ending) {
    absl::StrAppend(&text_, ",\n", R"({"ph":")", phase, R"(","name":")", name, R"(","ts":)",
                    Advance(time), place_, ending);
  }
  // Microseconds with two decimals.
  std::string Advance(int64_t time) {
    last_tick_ = std::max(last_tick_ + 1, (time - origin_) / 10);
    return absl::StrCat(last_tick_ / 100, ".", absl::Dec(last_tick_ % 100, absl::kZeroPad2));
  }

  std::string& text_;
  const std::string place_;
  const int64_t origin_;
  int64_t& last_tick_;
};

std::string Trace::Header() const {
  return absl::StrCat(
      R"({"ph":"M","name":"process_name","pid":0,"args":{"start_time_since_epoch_in_micros":)",
      options_.origin_epoch_micros, R"(,"name":"hvd"}})");
}

Trace::Row Trace::RowOf(const TimelineRecord& record, std::string& text) {
  if (last_times_.size() >= kMostRows) {
    last_times_.clear();
    pids_.clear();
  }
  const auto describe = [&text](const char* what, const std::string& place, const char* key,
                                const auto& value) {
    absl::StrAppend(&text, ",\n", R"({"ph":"M","name":")", what, "\"", place, R"(,"args":{")", key,
                    "\":", value, "}}");
  };
  const auto [process, is_new_name] = pids_.try_emplace(record.name, last_pid_ + 1);
  const int64_t pid = process->second;
  std::string place = absl::StrCat(R"(,"pid":)", pid);
  if (is_new_name) {
    last_pid_ = pid;
    describe("process_name", place, "name", Quoted(process->first));
    describe("process_sort_index", place, "sort_index", pid);
  }
  // Perfetto takes thread 0 for the kernel's idle task, whichever process it is in.
  absl::StrAppend(&place, R"(,"tid":)", record.host + 1);
  const auto [row, is_new_row] = last_times_.try_emplace({pid, record.host}, 0);
  if (is_new_row && static_cast<size_t>(record.host) < options_.host_names.size()) {
    describe("thread_name", place, "name", Quoted(options_.host_names[record.host]));
  }
  return {text, std::move(place), options_.origin, row->second};
}

void Trace::Append(const TimelineRecord& record, std::string& text) {
  Row row = RowOf(record, text);
  const std::string kind = absl::AsciiStrToUpper(NameOf(record.kind));

  row.Begin("NEGOTIATE_" + kind, record.ready.front().time);
  for (const RankReady& ready : record.ready) row.Mark(absl::StrCat(ready.rank), ready.time);
  int64_t time = record.scheduled;
  row.End(time);
  if (options_.mark_cycles && record.starts_batch && record.host == 0) row.Cycle(time);
  if (record.activities.empty()) return;

  row.Begin(kind, time);
  for (const Activity& activity : record.activities) {
    row.Begin(ActivityName(activity.type, kind), time);
    row.End(time = activity.end);
  }
  if (record.tensor_count == 0) return row.End(time);
  row.End(time, absl::StrCat(R"(,"args":{"dtype":")", NameOf(record.first_tensor.dtype),
                             R"(","shape":"[)", absl::StrJoin(record.first_tensor.shape, ", "),
                             R"(]","tensors":)", record.tensor_count, "}"));
}

}  // namespace hvd
