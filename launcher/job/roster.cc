#include "launcher/job/roster.h"

#include <algorithm>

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
    if (!worker.active() || vacant[worker.slot.host]-- > 0) continue;
    worker.role = Worker::Role::kRetiring;
    change.retired.push_back(id);
  }
  // A retiring worker still holds its slot, and perhaps a GPU.
  for (const auto& [id, worker] : workers_) {
    if (worker.role == Worker::Role::kRetiring && !worker.exited) --vacant[worker.slot.host];
  }
  int room = max_size_ - CountActive();
  for (const HostSlots& host : hosts) {
    const int count = busy.contains(host.name) ? 0 : std::min(room, vacant[host.name]);
    if (count <= 0) continue;
    room -= count;
    WorkerIds& batch = change.added.emplace_back();
    for (int i = 0; i < count; ++i) batch.push_back(Append({host.name}));
  }
  if (!change.added.empty()) PlaceUnstarted();
  return change;
}

WorkerIds Roster::Add(const std::vector<Slot>& slots) {
  WorkerIds ids;
  // Workers that have started may form a generation, and train, before these are ready.
  const bool others_run = std::ranges::any_of(
      workers_, [](const auto& entry) { return entry.second.started && entry.second.active(); });
  for (const Slot& slot : slots) ids.push_back(Append(slot));
  PlaceUnstarted();
  if (!others_run) return ids;
  for (const int64_t id : ids) workers_[id].placement["HVD_NEWCOMER"] = "1";
  return ids;
}

int64_t Roster::Append(Slot slot) {
  const auto id = static_cast<int64_t>(workers_.size());
  workers_[id].slot = std::move(slot);
  return id;
}

void Roster::PlaceUnstarted() {
  std::map<int64_t, Slot> slots;
  for (const auto& [id, worker] : workers_) {
    if (worker.active()) slots[id] = worker.slot;
  }
  const bool under_way =
      std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.member; });
  for (auto& [id, placement] : Place(slots)) {
    Worker& worker = workers_[id];
    if (worker.started) continue;
    worker.rank = placement.rank;
    worker.placement = std::move(placement.variables);
    worker.placement["HVD_NEWCOMER"] = under_way ? "1" : "0";
  }
}

WorkerIds Roster::Blacklist(const std::string& host, Clock::time_point now) {
  Record& record = records_[host];
  record.barred_until = Clock::time_point::max();
  if (backoff_) {
    const Clock::duration unit = backoff_->shortest;
    // The jitter keeps hosts that failed together from coming back together.
    const Clock::duration jitter(random_() % std::max<uint64_t>(unit.count(), 1));
    const Clock::duration wait = unit * (1 << std::min(record.failures, 12)) + jitter;
    record.barred_until = now + std::min(wait, backoff_->longest);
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
    if (worker.slot.host == host && !worker.exited) ids.push_back(id);
  }
  return ids;
}

}  // namespace hvd::launcher
