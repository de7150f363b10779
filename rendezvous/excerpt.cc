#include "rendezvous/excerpt.h"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "proto/limits.h"
#include "rendezvous/tree_shape.h"

namespace hvd::rendezvous {
namespace {

using Excerpt = wire::Notice::Excerpt;

// Up to this size every agent gets all names, and never has to ask for one.
constexpr size_t kShortNamesBytes = 1024;
constexpr size_t kMostDigits = 9;

// The next ranks go to `hosts` consecutive hosts, `ranks_each` to each, and that `repeats` times.
// So hosts that are filled in order take one sweep, and so do ranks that are dealt round.
struct Sweep {
  uint32_t first_host = 0, hosts = 1, ranks_each = 1, repeats = 1;
};
constexpr int kNumbersPerSweep = 4;

// Drops each sweep that `absorb` has added to the one before it.
std::vector<Sweep> Joined(const std::vector<Sweep>& sweeps, const auto& absorb) {
  std::vector<Sweep> joined;
  for (const Sweep& next : sweeps) {
    if (joined.empty() || !absorb(joined.back(), next)) joined.push_back(next);
  }
  return joined;
}

std::vector<Sweep> SweepsOf(const std::vector<Host>& hosts) {
  std::vector<Sweep> by_rank;
  for (uint32_t host = 0; host < hosts.size(); ++host) {
    by_rank.resize(std::max<size_t>(by_rank.size(), hosts[host].ranks.back() + 1));
    for (const int rank : hosts[host].ranks) by_rank[rank].first_host = host;
  }
  const auto same_host = [](Sweep& last, const Sweep& next) {
    if (next.first_host != last.first_host) return false;
    ++last.ranks_each;
    return true;
  };
  const auto next_host = [](Sweep& last, const Sweep& next) {
    if (next.first_host != last.first_host + last.hosts) return false;
    if (next.ranks_each != last.ranks_each) return false;
    ++last.hosts;
    return true;
  };
  const auto same_again = [](Sweep& last, const Sweep& next) {
    if (next.first_host != last.first_host || next.hosts != last.hosts) return false;
    if (next.ranks_each != last.ranks_each) return false;
    ++last.repeats;
    return true;
  };
  return Joined(Joined(Joined(by_rank, same_host), next_host), same_again);
}

bool ReadLayout(const Excerpt& excerpt, std::vector<Host>& hosts) {
  const auto& numbers = excerpt.layout();
  if (numbers.size() % kNumbersPerSweep != 0) return false;
  int rank = 0;
  for (int at = 0; at < numbers.size(); at += kNumbersPerSweep) {
    const Sweep sweep{numbers[at], numbers[at + 1], numbers[at + 2], numbers[at + 3]};
    const double ranks = 1.0 * sweep.hosts * sweep.ranks_each * sweep.repeats;
    if (ranks == 0 || rank + ranks > kMaxRanks || sweep.first_host > hosts.size()) return false;
    hosts.resize(std::max<size_t>(hosts.size(), sweep.first_host + sweep.hosts));
    for (uint32_t repeat = 0; repeat < sweep.repeats; ++repeat) {
      for (Host& host : std::span(hosts).subspan(sweep.first_host, sweep.hosts)) {
        host.ranks.reserve(size_t{sweep.ranks_each} * sweep.repeats);
        for (uint32_t count = 0; count < sweep.ranks_each; ++count) host.ranks.push_back(rank++);
      }
    }
  }
  return rank > 0;
}

std::string NameInRun(const Excerpt::Names& run, uint32_t index) {
  if (run.count() == 0) return run.prefix();
  return absl::StrFormat("%s%0*d%s", run.prefix(), static_cast<int>(run.digits()),
                         run.first() + index, run.suffix());
}

// The longest run that starts with the first host. The number that counts up is the one in which
// the first two names differ.
Excerpt::Names FirstRunOfNames(std::span<const Host> hosts) {
  const std::string& name = hosts[0].name;
  Excerpt::Names alone;
  alone.set_prefix(name);
  if (hosts.size() == 1) return alone;
  size_t begin = std::ranges::mismatch(name, hosts[1].name).in1 - name.begin(), end = begin;
  while (begin > 0 && absl::ascii_isdigit(name[begin - 1])) --begin;
  while (end < name.size() && absl::ascii_isdigit(name[end])) ++end;
  begin = std::max(begin, end - std::min(end, kMostDigits));
  uint32_t first = 0;
  if (!absl::SimpleAtoi(name.substr(begin, end - begin), &first)) return alone;
  Excerpt::Names run;
  run.set_prefix(name.substr(0, begin));
  run.set_first(first);
  run.set_digits(end - begin);
  run.set_suffix(name.substr(end));
  run.set_count(1);
  while (run.count() < hosts.size() && NameInRun(run, run.count()) == hosts[run.count()].name) {
    run.set_count(run.count() + 1);
  }
  return run.count() > 1 ? run : alone;
}

bool ReadNames(const Excerpt& excerpt, std::vector<Host>& hosts) {
  size_t host = 0;
  for (const Excerpt::Names& run : excerpt.names()) {
    const uint32_t count = std::max(run.count(), 1U);
    if (count > hosts.size() - host || run.digits() > kMostDigits) return false;
    for (uint32_t index = 0; index < count; ++index) hosts[host++].name = NameInRun(run, index);
  }
  return true;
}

bool ReadContacts(const Excerpt& excerpt, std::vector<Host>& hosts) {
  for (const Excerpt::Contact& contact : excerpt.contacts()) {
    if (contact.host() >= hosts.size()) return false;
    Host& host = hosts[contact.host()];
    host.name = contact.name();
    host.address = contact.address();
    host.port = contact.port();
    host.workers = {contact.workers().begin(), contact.workers().end()};
    if (!host.workers.empty() && host.workers.size() != host.ranks.size()) return false;
  }
  return true;
}

}  // namespace

ExcerptWriter::ExcerptWriter(std::shared_ptr<const Generation> generation)
    : generation_(std::move(generation)) {
  layout_.set_number(generation_->number);
  layout_.set_nonce(generation_->nonce);
  for (const auto& [name, value] : generation_->settings) {
    wire::Variable& variable = *layout_.add_settings();
    variable.set_name(name);
    variable.set_value(value);
  }
  for (const Sweep& sweep : SweepsOf(generation_->hosts)) {
    for (const uint32_t number : {sweep.first_host, sweep.hosts, sweep.ranks_each, sweep.repeats}) {
      layout_.add_layout(number);
    }
  }
  for (std::span<const Host> rest = generation_->hosts; !rest.empty();) {
    const Excerpt::Names& run = *names_.add_names() = FirstRunOfNames(rest);
    rest = rest.subspan(std::max(run.count(), 1U));
  }
  names_are_short_ = names_.ByteSizeLong() <= kShortNamesBytes;
}

wire::Notice ExcerptWriter::NoticeFor(int host) const {
  wire::Notice notice;
  Excerpt& excerpt = *notice.mutable_excerpt() = layout_;
  // The root reports stalls and writes the timeline, and so may name any host.
  if (names_are_short_ || host == 0) excerpt.MergeFrom(names_);

  const int host_count = static_cast<int>(generation_->hosts.size());
  const TreePlace place = PlaceInTree(host, host_count);
  std::vector<int> contacts = ProbedHosts(host, host_count);
  contacts.push_back(host);
  if (place.parent >= 0) contacts.push_back(place.parent);
  for (const TreeBranch& child : ChildBranches(place.branch)) contacts.push_back(child.host);
  std::ranges::sort(contacts);
  contacts.erase(std::unique(contacts.begin(), contacts.end()), contacts.end());
  for (const int index : contacts) {
    const Host& other = generation_->hosts[index];
    Excerpt::Contact& contact = *excerpt.add_contacts();
    contact.set_host(index);
    contact.set_name(other.name);
    contact.set_address(other.address);
    contact.set_port(other.port);
    if (index == host) contact.mutable_workers()->Add(other.workers.begin(), other.workers.end());
  }
  return notice;
}

std::optional<Generation> ReadExcerpt(const Excerpt& excerpt) {
  Generation generation{.number = excerpt.number(), .nonce = excerpt.nonce()};
  for (const wire::Variable& it : excerpt.settings()) generation.settings[it.name()] = it.value();
  if (!ReadLayout(excerpt, generation.hosts) || !ReadNames(excerpt, generation.hosts) ||
      !ReadContacts(excerpt, generation.hosts)) {
    return std::nullopt;
  }
  return generation;
}

}  // namespace hvd::rendezvous
