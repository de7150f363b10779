#include "backends/cuda/slices.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace hvd::cuda {

Slicer::Slicer(const Group& group, std::span<const int> hosts) : position_(group.position) {
  std::map<int, int> indices;
  for (int site = 0; site < std::ssize(group.sites); ++site) {
    const auto [entry, is_new] = indices.emplace(hosts.empty() ? site : hosts[site], host_count());
    Host& host = is_new ? hosts_.emplace_back() : hosts_[entry->second];
    host.sites.push_back(site);
    host.weights.push_back(group.weights[site]);
    columns_ = std::max(columns_, std::ssize(host.sites));
    if (site == position_) own_host_ = entry->second;
  }
}

// The data is a row of equal columns, each with one cell for each host. A host deals whole columns
// to its sites, so a site of a small host gets several. A column's owners are a second-round team.
std::vector<Round> Slicer::Plan(std::span<std::byte> data) const {
  const int64_t cell_count = columns_ * host_count();
  const int64_t cell_bytes = AlignSlice((std::ssize(data) + cell_count - 1) / cell_count);
  const auto start = [&](int64_t column, int cell) {
    return data.data() + std::min(std::ssize(data), (column * host_count() + cell) * cell_bytes);
  };
  const auto owner = [&](const Host& host, int64_t column) {
    return host.sites[column * std::ssize(host.sites) / columns_];
  };
  const auto add = [&](Team& team, int site, std::span<std::byte> slice) {
    team.members.push_back({site, slice});
    if (site == position_) team.own = slice;
  };
  const Host& own = hosts_[own_host_];
  std::vector<Round> rounds;

  if (own.sites.size() > 1) {
    Team& team = rounds.emplace_back(Round{{Team{}}, own.weights}).teams.front();
    int64_t end = 0;
    for (const int site : own.sites) {
      const int64_t begin = end;
      while (end < columns_ && owner(own, end) == site) ++end;
      add(team, site, {start(begin, 0), start(end, 0)});
    }
  }

  if (host_count() > 1) {
    Round& round = rounds.emplace_back();
    for (const Host& host : hosts_) {
      round.weights.push_back(std::reduce(host.weights.begin(), host.weights.end()));
    }
    for (int64_t column = 0; column < columns_; ++column) {
      if (owner(own, column) != position_) continue;
      Team& team = round.teams.emplace_back();
      for (int host = 0; host < host_count(); ++host) {
        add(team, owner(hosts_[host], column), {start(column, host), start(column, host + 1)});
      }
    }
  }
  return rounds;
}

std::vector<Round> Slicer::PlanScatter(std::span<const std::span<std::byte>> slices) const {
  const Host& own = hosts_[own_host_];
  Round within{.weights = own.weights}, between;
  const auto add_team = [&](Round& round, const std::vector<int>& sites, int receiver,
                            std::span<std::byte> slice) {
    Team& team = round.teams.emplace_back();
    for (const int site : sites) {
      team.members.push_back({site, site == receiver ? slice : slice.first(0)});
    }
    if (receiver == position_) team.own = slice;
  };
  for (const Host& host : hosts_) {
    between.weights.push_back(std::reduce(host.weights.begin(), host.weights.end()));
    for (size_t index = 0; index < host.sites.size(); ++index) {
      const int site = host.sites[index];
      if (slices[site].empty()) continue;
      const auto collector = [&](const Host& on) { return on.sites[index % on.sites.size()]; };
      if (own.sites.size() > 1) add_team(within, own.sites, collector(own), slices[site]);
      if (host_count() == 1 || collector(own) != position_) continue;
      std::vector<int> collectors(hosts_.size());
      std::ranges::transform(hosts_, collectors.begin(), collector);
      add_team(between, collectors, site, slices[site]);
    }
  }
  std::vector<Round> rounds = {std::move(within), std::move(between)};
  std::erase_if(rounds, [](const Round& round) { return round.teams.empty(); });
  return rounds;
}

}  // namespace hvd::cuda
