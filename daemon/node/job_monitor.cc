#include "daemon/node/job_monitor.h"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <mutex>

#include "absl/time/clock.h"
#include "platform/settings.h"
#include "rendezvous/status/endpoints.h"
#include "rendezvous/status/metrics.h"
#include "rendezvous/status/sockets.h"

namespace hvd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kSamplePeriod = std::chrono::seconds(1);
constexpr size_t kSamplesInRate = 5;
constexpr size_t kMaxTextBytes = 200;

class Monitor final : public JobMonitor {
 public:
  Monitor(EventLoop& loop, const RendezvousOptions& access,
          std::function<GenerationSnapshot()> snapshot)
      : access_(access),
        snapshot_(std::move(snapshot)),
        job_(DescribeJob(access, {})),
        socket_(loop, [this] { return Answer(Take()); }) {
    auto opened =
        Endpoints::Open(Setting("HVD_HEALTH_ADDRESS"), Setting("HVD_METRICS_ADDRESS"), [this] {
          const std::lock_guard lock(mutex_);
          return FormatMetrics({latest_});
        });
    if (opened.ok()) {
      endpoints_ = *std::move(opened);
    } else {
      std::fprintf(stderr, "hvd-agent: %s\n", std::string(opened.status().message()).c_str());
    }
  }

  void Follow(const Generation& generation, RendezvousClient& rendezvous) override {
    job_ = DescribeJob(access_, generation);
    store_ = access_.target.empty() ? nullptr : rendezvous.OpenStore(generation.number);
    samples_.clear();
    Tick();
  }

  void Tick() override {
    if (!samples_.empty() && Clock::now() < samples_.back().time + kSamplePeriod) return;
    samples_.push_back(Take());
    if (samples_.size() > kSamplesInRate) samples_.pop_front();
    wire::StatusAnswer answer = Answer(samples_.back());
    if (store_ != nullptr && !samples_.back().ranks.empty()) {
      store_->Set(StatusKey(access_.host), answer.job().hosts(0).SerializeAsString()).IgnoreError();
    }
    const std::lock_guard lock(mutex_);
    latest_ = std::move(answer);
  }

 private:
  struct Sample {
    Clock::time_point time;
    std::vector<RankSnapshot> ranks;
  };

  Sample Take() const { return {Clock::now(), snapshot_().ranks}; }

  wire::StatusAnswer Answer(const Sample& now) const {
    wire::StatusAnswer answer = now.ranks.empty() ? DescribeJob(access_, {}) : job_;
    wire::HostStatus& host = *answer.mutable_job()->add_hosts();
    host.set_name(Printable(access_.host));
    host.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
    const bool comparable = !samples_.empty() && samples_.front().ranks.size() == now.ranks.size();
    const Sample& then = comparable ? samples_.front() : now;
    const double seconds = std::chrono::duration<double>(now.time - then.time).count();
    for (size_t i = 0; i < now.ranks.size(); ++i) {
      const RankSnapshot& seen = now.ranks[i];
      const auto rate = [&](uint64_t RankSnapshot::*counter) {
        return seconds > 0 ? static_cast<double>(seen.*counter - then.ranks[i].*counter) / seconds
                           : 0;
      };
      wire::RankStatus& rank = *host.add_ranks();
      rank.set_rank(seen.rank);
      rank.set_pid(seen.pid);
      rank.set_stopped(seen.stopped);
      rank.set_waits_for(Printable(seen.waits_for.name.substr(0, kMaxTextBytes)));
      rank.set_location(Printable(seen.waits_for.location.substr(0, kMaxTextBytes)));
      rank.set_collectives(static_cast<double>(seen.collectives));
      rank.set_bytes(static_cast<double>(seen.bytes));
      rank.set_waited_seconds(static_cast<double>(seen.waited_nanos) / 1e9);
      rank.set_collectives_per_second(rate(&RankSnapshot::collectives));
      rank.set_bytes_per_second(rate(&RankSnapshot::bytes));
      rank.set_waiting_share(std::min(rate(&RankSnapshot::waited_nanos) / 1e9, 1.0));
      rank.set_replica_differences(seen.findings.replica_differences);
      rank.set_non_finite(seen.findings.non_finite);
      rank.set_straggler_cost(seen.findings.straggler_cost);
      rank.set_link_cost(seen.findings.link_cost);
      rank.set_finding(Printable(seen.findings.latest));
    }
    return answer;
  }

  const RendezvousOptions access_;
  const std::function<GenerationSnapshot()> snapshot_;
  wire::StatusAnswer job_;
  std::unique_ptr<KeyValueStore> store_;
  std::deque<Sample> samples_;
  StatusSocket socket_;

  std::mutex mutex_;
  wire::StatusAnswer latest_;  // Guarded by mutex_.
  std::unique_ptr<Endpoints> endpoints_;
};

}  // namespace

std::unique_ptr<JobMonitor> JobMonitor::Open(EventLoop& loop, const RendezvousOptions& access,
                                             std::function<GenerationSnapshot()> snapshot) {
  return std::make_unique<Monitor>(loop, access, std::move(snapshot));
}

}  // namespace hvd
