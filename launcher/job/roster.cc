#include "launcher/job/roster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace hvd::launcher {

Roster::Change Roster::Fit(const HostList& hosts, const std::set<std::string>& busy,
                           Clock::time_point now) {
  std::map<std::string, int> vacant;
  for (const HostSlots& host : hosts) vacant[host.name] = host.slots;
  std::erase_if(leaving_, [&](const std::string& host) { return !vacant.contains(host); });
  for (const std::string& host : leaving_) vacant.erase(host);
  for (const auto& [host, record] : records_) {
    if (now < record.barred_until) vacant.erase(host);
  }

  Change change;
  for (auto& [id, worker] : workers_) {
    if (!worker.active() || vacant[worker.host]-- > 0) continue;
    worker.role = Worker::Role::kRetiring;
    change.retired.push_back(id);
  }
  // A retiring worker still holds its slot, and perhaps a GPU.
  for (const auto& [id, worker] : workers_) {
    if (worker.role == Worker::Role::kRetiring && !worker.exited) --vacant[worker.host];
  }
  int room = max_size_ - CountActive();
  for (const HostSlots& host : hosts) {
    const int count = busy.contains(host.name) ? 0 : std::min(room, vacant[host.name]);
    if (count <= 0) continue;
    room -= count;
    WorkerIds& batch = change.added.emplace_back();
    for (int i = 0; i < count; ++i) {
      batch.push_back(static_cast<int64_t>(workers_.size()));
      workers_[batch.back()].host = host.name;
    }
  }
  if (!change.added.empty()) Place();
  return change;
}

void Roster::Place() {
  std::map<std::string, int> local_sizes;
  std::map<int, int> cross_sizes;
  struct Seat {
    int64_t id;
    int local_rank;
    int cross_rank;
  };
  std::vector<Seat> seats;
  for (const auto& [id, worker] : workers_) {
    if (!worker.active()) continue;
    const int local_rank = local_sizes[worker.host]++;
    seats.push_back({id, local_rank, cross_sizes[local_rank]++});
  }
  const bool under_way =
      std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.member; });
  for (int rank = 0; rank < seats.size(); ++rank) {
    const Seat& seat = seats[rank];
    Worker& worker = workers_[seat.id];
    if (worker.started) continue;
    worker.rank = rank;
    worker.placement = {{"HVD_WORKER_ID", absl::StrCat(seat.id)},
                        {"HVD_NEWCOMER", under_way ? "1" : "0"},
                        {"HOROVOD_HOSTNAME", worker.host},
                        {"HOROVOD_RANK", absl::StrCat(rank)},
                        {"HOROVOD_SIZE", absl::StrCat(seats.size())},
                        {"HOROVOD_LOCAL_RANK", absl::StrCat(seat.local_rank)},
                        {"HOROVOD_LOCAL_SIZE", absl::StrCat(local_sizes[worker.host])},
                        {"HOROVOD_CROSS_RANK", absl::StrCat(seat.cross_rank)},
                        {"HOROVOD_CROSS_SIZE", absl::StrCat(cross_sizes[seat.local_rank])}};
  }
}

WorkerIds Roster::Blacklist(const std::string& host, Clock::time_point now) {
  Record& record = records_[host];
  record.barred_until = Clock::time_point::max();
  if (cooldown_) {
    const std::chrono::milliseconds unit = cooldown_->shortest;
    // The jitter keeps hosts that failed together from coming back together.
    const auto wait = unit * (1 << std::min(record.failures, 12)) +
                      std::chrono::milliseconds(random_() % unit.count());
    record.barred_until = now + std::min<Clock::duration>(wait, cooldown_->longest);
  }
  ++record.failures;
  WorkerIds dismissed = On(host);
  for (const int64_t id : dismissed) workers_[id].role = Worker::Role::kDismissed;
  return dismissed;
}

void Roster::Assign(const Generation& generation) {
  for (const Host& host : generation.hosts) {
    for (size_t i = 0; i < host.workers.size(); ++i) {
      Worker& worker = workers_.at(host.workers[i]);
      worker.rank = host.ranks[i];
      worker.member = true;
    }
  }
}

int Roster::CountActive() const {
  return static_cast<int>(
      std::ranges::count_if(workers_, [](const auto& entry) { return entry.second.active(); }));
}

WorkerIds Roster::On(const std::string& host) const {
  WorkerIds ids;
  for (const auto& [id, worker] : workers_) {
    if (worker.host == host && !worker.exited) ids.push_back(id);
  }
  return ids;
}

}  // namespace hvd::launcher
