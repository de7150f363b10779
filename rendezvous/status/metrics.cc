#include "rendezvous/status/metrics.h"

#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace hvd {
namespace {

using Job = const wire::JobStatus&;
using Rank = const wire::RankStatus&;

struct Metric {
  const char* name;
  const char* type;
  const char* help;
  double (*value)(Job, Rank);
};

constexpr Metric kMetrics[] = {
    {"hvd_collectives_total", "counter", "Collectives that the rank has submitted.",
     [](Job, Rank rank) { return rank.collectives(); }},
    {"hvd_tensor_bytes_total", "counter", "Bytes in the tensors that the rank has submitted.",
     [](Job, Rank rank) { return rank.bytes(); }},
    {"hvd_wait_seconds_total", "counter", "Time that the rank has waited for collectives.",
     [](Job, Rank rank) { return rank.waited_seconds(); }},
    {"hvd_rank_blocked", "gauge", "1 if the rank has been waiting for one collective for long.",
     [](Job, Rank rank) { return rank.waits_for().empty() ? 0.0 : 1.0; }},
    {"hvd_rank_stopped", "gauge", "1 if the rank's process is stopped.",
     [](Job, Rank rank) { return rank.stopped() ? 1.0 : 0.0; }},
    {"hvd_replica_differences_total", "counter", "Checks that found the rank's replica to differ.",
     [](Job, Rank rank) { return rank.replica_differences(); }},
    {"hvd_non_finite_total", "counter", "How often NaNs or infinities began at the rank.",
     [](Job, Rank rank) { return rank.non_finite(); }},
    {"hvd_straggler_cost_ratio", "gauge", "The share of the job's time that is lost to the rank.",
     [](Job, Rank rank) { return rank.straggler_cost(); }},
    {"hvd_slow_link_cost_ratio", "gauge", "The share that is lost to the link of the rank's host.",
     [](Job, Rank rank) { return rank.link_cost(); }},
    {"hvd_generation", "gauge", "How often the rank's job has formed.",
     [](Job job, Rank) { return static_cast<double>(job.generation()); }},
};

std::string Escape(const std::string& label) {
  return absl::StrReplaceAll(label, {{"\\", "\\\\"}, {"\"", "\\\""}, {"\n", "\\n"}});
}

}  // namespace

std::string FormatMetrics(const std::vector<wire::StatusAnswer>& answers) {
  // By labels, because one repeated series would spoil the scrape for every user.
  std::map<std::string, std::pair<const wire::JobStatus*, const wire::RankStatus*>> series;
  std::set<std::pair<uint32_t, std::string>> jobs;
  for (const wire::StatusAnswer& answer : answers) {
    Job job = answer.job();
    for (const wire::HostStatus& host : job.hosts()) {
      jobs.emplace(job.uid(), job.id());
      for (Rank rank : host.ranks()) {
        // Prometheus keeps the label `job` for itself.
        series[absl::StrFormat(R"({uid="%d",job_id="%s",rank="%d"})", job.uid(), Escape(job.id()),
                               rank.rank())] = {&job, &rank};
      }
    }
  }
  std::string text = absl::StrFormat(
      "# HELP hvd_jobs Jobs that have an agent here.\n# TYPE hvd_jobs gauge\nhvd_jobs %d\n",
      jobs.size());
  for (const Metric& metric : kMetrics) {
    absl::StrAppendFormat(&text, "# HELP %1$s %2$s\n# TYPE %1$s %3$s\n", metric.name, metric.help,
                          metric.type);
    for (const auto& [labels, source] : series) {
      absl::StrAppendFormat(&text, "%s%s %.15g\n", metric.name, labels,
                            metric.value(*source.first, *source.second));
    }
  }
  return text;
}

}  // namespace hvd
