#include "launcher/ctl/jobs.h"

#include <algorithm>
#include <future>
#include <map>

#include "rendezvous/name_keys.h"
#include "rendezvous/status/sockets.h"

namespace hvd::ctl {
namespace {

using Hosts = std::map<std::string, wire::HostStatus>;

constexpr auto kFetchTimeout = std::chrono::seconds(3);
// A rank stands out if the others wait this much more of their time, on average.
constexpr double kNotableShare = 0.05;

// Reads the status that the other hosts have stored at the job's rendezvous, and the names that
// `access` lacks. It connects as an agent with no workers, which does not affect the job.
void Fetch(wire::StatusAnswer::Access& access, int generation, Hosts& hosts) {
  const auto client = RendezvousClient::Connect({.target = access.target(),
                                                 .job = access.job(),
                                                 .token = access.token(),
                                                 .credentials = access.credentials(),
                                                 .subset = access.subset(),
                                                 .host = "hvdctl"},
                                                {});
  if (!client.ok()) return;
  const std::unique_ptr<KeyValueStore> store = (*client)->OpenStore(generation);
  const std::future<void> fetched = std::async(std::launch::async, [&] {
    for (int index = 0; index < access.hosts_size(); ++index) {
      std::string& name = *access.mutable_hosts(index);
      if (name.empty()) name = store->Get(NameKey(index)).value_or("");
      if (hosts.contains(Printable(name))) continue;
      const absl::StatusOr<std::string> bytes = store->Get(StatusKey(name));
      if (wire::HostStatus host; bytes.ok() && host.ParseFromString(*bytes))
        hosts[host.name()] = host;
    }
  });
  fetched.wait_for(kFetchTimeout);
  store->Cancel();
}

// All ranks run the same collectives, so the one that waits least is the one that comes last.
void FindSlowest(wire::JobStatus& job) {
  const wire::RankStatus* least = nullptr;
  double sum = 0;
  int count = 0;
  for (const wire::HostStatus& host : job.hosts()) {
    for (const wire::RankStatus& rank : host.ranks()) {
      if (least == nullptr || rank.waiting_share() < least->waiting_share()) least = &rank;
      sum += rank.waiting_share();
      ++count;
    }
  }
  if (count < 2 || count < job.size()) return;
  const double others = (sum - least->waiting_share()) / (count - 1);
  if (others - least->waiting_share() > kNotableShare) job.set_slowest_rank(least->rank());
}

wire::JobStatus Merge(const std::vector<wire::StatusAnswer>& answers) {
  const wire::StatusAnswer& latest =
      *std::ranges::max_element(answers, {}, [](const auto& it) { return it.job().generation(); });
  wire::JobStatus job = latest.job();
  job.clear_hosts();
  Hosts hosts;
  for (const wire::StatusAnswer& answer : answers) {
    if (answer.job().generation() != job.generation()) continue;
    for (const wire::HostStatus& host : answer.job().hosts()) hosts[host.name()] = host;
  }
  wire::StatusAnswer::Access access = latest.access();
  if (hosts.size() < access.hosts_size() || std::ranges::count(access.hosts(), "") > 0) {
    Fetch(access, job.generation(), hosts);
  }
  for (int index = 0; index < access.hosts_size(); ++index) {
    const std::string name =
        access.hosts(index).empty() ? NameByNumber(index) : access.hosts(index);
    wire::HostStatus& host = *job.add_hosts();
    if (const auto known = hosts.extract(Printable(name))) host = known.mapped();
    host.set_name(Printable(name));
  }
  for (const auto& [name, host] : hosts) *job.add_hosts() = host;
  FindSlowest(job);
  return job;
}

}  // namespace

void GatherJobs(wire::Overview& overview) {
  std::map<std::pair<uint32_t, std::string>, std::vector<wire::StatusAnswer>> jobs;
  for (wire::StatusAnswer& answer : SurveyJobs()) {
    jobs[{answer.job().uid(), answer.job().id()}].push_back(answer);
  }
  for (const auto& [key, answers] : jobs) *overview.add_jobs() = Merge(answers);
}

}  // namespace hvd::ctl
