#include "launcher/job/roster.h"

#include <algorithm>

namespace hvd::launcher {

Roster::Change Roster::Fit(const HostList& hosts, const std::set<std::string>& busy,
                           Clock::time_point now, int min_size) {
  std::map<std::string, int> slots;
  for (const HostSlots& host : hosts) slots[host.name] = host.slots;
  std::erase_if(leaving_, [&](const std::string& host) { return !slots.contains(host); });
  for (const std::string& host : leaving_) slots.erase(host);

  Change change;
  // A worker that is on its way out still holds its slot, and perhaps a GPU.
  std::set<std::pair<std::string, int>> taken = closed_slots_;
  for (auto& [id, worker] : workers_) {
    if (worker.exited) continue;
    const std::pair slot(worker.slot.host, worker.local_rank);
    taken.insert(slot);
    if (!worker.active()) continue;
    if (worker.local_rank < slots[slot.first] && !closed_slots_.contains(slot)) continue;
    worker.role = Worker::Role::kRetiring;
    worker.wanted_back = false;
    change.retired.push_back(id);
  }
  int room = max_size_ - CountActive();
  if (HandsOver()) {
    int returning = 0;
    for (auto& [id, worker] : workers_) {
      const std::pair slot(worker.slot.host, worker.local_rank);
      if (worker.role != Worker::Role::kRetiring || !worker.member || worker.exited) continue;
      if (worker.local_rank >= slots[slot.first] || closed_slots_.contains(slot)) continue;
      if (returning >= room) break;
      ++returning;
      if (!std::exchange(worker.wanted_back, true)) change.wanted_back.push_back(id);
    }
    // Otherwise the holder is in the next generation beside the newcomers.
    room -= returning > 0 ? returning : static_cast<int>(max_size_ > min_size);
  }
  for (const HostSlots& host : hosts) {
    if (busy.contains(host.name) || IsBarred(host.name, now)) continue;
    WorkerIds batch;
    for (int local_rank = 0; local_rank < slots[host.name] && room > 0; ++local_rank) {
      if (taken.contains({host.name, local_rank})) continue;
      const std::optional<int64_t> spare = FindSpare(host.name);
      const int64_t id = spare ? *spare : Append({host.name});
      (workers_[id].started ? change.seated : batch).push_back(id);
      workers_[id].role = Worker::Role::kActive;
      workers_[id].local_rank = local_rank;
      --room;
    }
    if (!batch.empty()) change.added.push_back(std::move(batch));
  }
  if (!change.added.empty() || !change.seated.empty()) PlaceUnstarted(change.seated);
  return change;
}

bool Roster::HandsOver() const {
  const auto has_member = [&](Worker::Role role) {
    return std::ranges::any_of(workers_, [&](const auto& entry) {
      return entry.second.member && !entry.second.exited && entry.second.role == role;
    });
  };
  return has_member(Worker::Role::kRetiring) && !has_member(Worker::Role::kActive);
}

// The oldest, which is the likeliest to have loaded.
std::optional<int64_t> Roster::FindSpare(const std::string& host) const {
  if (!has_spares_) return std::nullopt;
  for (const int64_t id : On(host)) {
    if (workers_.at(id).role == Worker::Role::kSpare) return id;
  }
  return std::nullopt;
}

void Roster::AddSpares(const std::string& host, int count, Clock::time_point now) {
  if (IsBarred(host, now) || leaving_.contains(host)) return;
  for (const int64_t id : On(host)) count -= workers_[id].role == Worker::Role::kSpare;
  for (; count > 0; --count) {
    const int64_t id = Append({host});
    workers_[id].role = Worker::Role::kSpare;
    workers_[id].rank = static_cast<int>(id);  // A label for its output.
    has_spares_ = true;
  }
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

void Roster::PlaceUnstarted(const WorkerIds& seated) {
  std::map<int64_t, Slot> slots;
  for (const auto& [id, worker] : workers_) {
    if (worker.active()) slots[id] = worker.slot;
  }
  const bool under_way =
      std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.member; });
  for (auto& [id, placement] : Place(slots)) {
    Worker& worker = workers_[id];
    if (worker.started && std::ranges::count(seated, id) == 0) continue;
    worker.rank = placement.rank;
    worker.placement = std::move(placement.variables);
    worker.placement["HVD_NEWCOMER"] = under_way ? "1" : "0";
    if (worker.local_rank < 0) continue;
    worker.placement["HOROVOD_LOCAL_RANK"] = worker.placement["HVD_LOCAL_RANK"] =
        std::to_string(worker.local_rank);
  }
}

void Roster::Bar(const std::string& host, Clock::time_point now) {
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
}

bool Roster::IsBarred(const std::string& host, Clock::time_point now) const {
  const auto record = records_.find(host);
  return record != records_.end() && now < record->second.barred_until;
}

WorkerIds Roster::Blacklist(const std::string& host, Clock::time_point now) {
  Bar(host, now);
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
