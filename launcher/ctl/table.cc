#include "launcher/ctl/table.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "rendezvous/status/sockets.h"

namespace hvd::ctl {
namespace {

using Row = std::vector<std::string>;

constexpr double kStaleSeconds = 5;

std::string Align(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&line, "  %-*s", static_cast<int>(widths[i]), Printable(row[i]));
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string Count(int number, const char* noun) {
  return absl::StrCat(number, " ", noun, number == 1 ? "" : "s");
}

std::string StateOf(const wire::RankStatus& rank) {
  if (rank.stopped()) return "stopped";
  if (rank.waits_for().empty()) return "running";
  return absl::StrCat("waits for ", rank.waits_for(), rank.location().empty() ? "" : " at ",
                      rank.location());
}

std::string FormatJob(const wire::JobStatus& job) {
  const std::string title = absl::StrCat("job ", Printable(job.id()), " of uid ", job.uid(), ": ");
  if (job.generation() == 0) return title + "waiting for its ranks to call init()\n";
  std::vector<Row> rows = {{"rank", "host", "pid", "collectives/s", "MB/s", "waiting", "state"}};
  std::string notes;
  for (const wire::HostStatus& host : job.hosts()) {
    const double age = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()) - host.time();
    if (host.time() == 0) {
      absl::StrAppend(&notes, "  Nothing is known of host ", Printable(host.name()), ".\n");
    } else if (age > kStaleSeconds) {
      absl::StrAppendFormat(&notes, "  Host %s was last heard from %.0f s ago, by its clock.\n",
                            Printable(host.name()), age);
    }
    for (const wire::RankStatus& rank : host.ranks()) {
      rows.push_back({absl::StrCat(rank.rank()), host.name(), absl::StrCat(rank.pid()),
                      absl::StrFormat("%.1f", rank.collectives_per_second()),
                      absl::StrFormat("%.1f", rank.bytes_per_second() / 1e6),
                      absl::StrFormat("%.0f%%", 100 * rank.waiting_share()), StateOf(rank)});
      if (!rank.finding().empty())
        absl::StrAppend(&notes, "  Warning: ", Printable(rank.finding()), "\n");
      if (!job.has_slowest_rank() || job.slowest_rank() != rank.rank()) continue;
      absl::StrAppend(&notes, "  The others wait most for rank ", rank.rank(), " on host ",
                      Printable(host.name()), ".\n");
    }
  }
  return absl::StrCat(title, Count(job.size(), "rank"), ", generation ", job.generation(), "\n",
                      Align(rows), notes);
}

}  // namespace

std::string FormatOverview(const wire::Overview& overview) {
  std::string text;
  if (!overview.nodes().empty()) {
    std::vector<Row> rows = {{"host", "slots", "jobs"}};
    for (const wire::Overview::Node& node : overview.nodes()) {
      rows.push_back({node.name(), absl::StrCat(node.slots()), absl::StrCat(node.jobs())});
    }
    absl::StrAppend(&text, Count(overview.nodes_size(), "registered host"), "\n", Align(rows));
  }
  for (const wire::JobStatus& job : overview.jobs()) {
    absl::StrAppend(&text, text.empty() ? "" : "\n", FormatJob(job));
  }
  if (overview.jobs().empty()) text += "No job that you may see runs on this machine.\n";
  return text;
}

}  // namespace hvd::ctl
