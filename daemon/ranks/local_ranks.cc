#include "daemon/ranks/local_ranks.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "platform/local_socket.h"
#include "platform/resource_limits.h"
#include "platform/status_macros.h"
#include "window/host_table.h"

namespace hvd {
namespace {

constexpr int64_t kTicksPerSecond = std::chrono::seconds(1) / kTick;
constexpr int64_t kStoppedWarningTicks = 3 * kTicksPerSecond;

// A write to a rank that is gone fails, but Lose() knows the cause better.
bool IsGone(const Applicant& rank) { return !rank.socket.valid() || IsHungUp(rank.socket); }

absl::StatusOr<SharedFd> Duplicate(int fd) {
  auto copy = std::make_shared<const Fd>(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy->valid()) return SystemError("can't pass a descriptor on");
  return copy;
}

}  // namespace

Failure LossOf(const WatchedProcess& process, Suspect suspect) {
  const std::optional<int> status = process.wait_status();
  const bool ended = status || process.state() == WatchedProcess::State::kEnded;
  return {.kind = ended ? Failure::Kind::kRankEnded : Failure::Kind::kRankDisconnected,
          .suspects = {std::move(suspect)},
          .wait_status = status.value_or(Failure::kUnknownStatus)};
}

LocalRanks::LocalRanks(Context context, std::shared_ptr<const HostSegment> segment,
                       std::vector<Applicant> applicants)
    : context_(std::move(context)), segment_(std::move(segment)) {
  for (const int number : context_.tree.ranks_of(context_.host).List()) {
    const int local_rank = static_cast<int>(ranks_.size());
    Rank& rank =
        ranks_.emplace_back(std::move(applicants[local_rank]), number, *segment_, local_rank);
    // After its hello a rank sends nothing, so its socket becomes readable only when it closes.
    rank.watch.emplace(context_.loop, rank.who.socket.get(),
                       [this, local_rank] { Lose(local_rank); });
    everybody_.push_back(local_rank);
  }
}

std::string LocalRanks::Describe(const Rank& rank) const {
  return context_.tree.Describe(RankSet::Of(rank.rank));
}

void LocalRanks::Blame(const Rank& rank, Failure::Kind kind, absl::string_view details) {
  context_.negotiator.Blame({.kind = kind,
                             .suspects = {context_.tree.RankAsSuspect(rank.rank)},
                             .details = std::string(details)});
}

void LocalRanks::BlameHost(absl::string_view details) {
  context_.negotiator.Blame({.kind = Failure::Kind::kHostError,
                             .suspects = {context_.tree.HostAsSuspect(context_.host)},
                             .details = std::string(details)});
}

void LocalRanks::Welcome(int64_t generation, std::shared_ptr<const SetSegment> global_set) {
  std::set<int> cpus;
  for (const Rank& rank : ranks_)
    cpus.insert(rank.who.hello.cpus.begin(), rank.who.hello.cpus.end());
  if (context_.tree.host_count() > 1 || context_.settings.geometry.always_exchange ||
      cpus.size() >= 2 * ranks_.size()) {
    segment_->host().demand = 1;
  }
  hvd::Welcome welcome{
      .generation = generation,
      .size = context_.tree.size(),
      .geometry = context_.settings.geometry,
      .crowded = ranks_.size() > cpus.size(),
      .agent_pid = getpid(),
      .silence_ms = (context_.settings.negotiation.silence_ticks * kTick + kTick).count()};
  absl::StatusOr<std::vector<SharedFd>> descriptors = DescriptorsOfWelcome();
  welcome.outcome = Outcome::Of(descriptors.status());
  for (Rank& rank : ranks_) {
    welcome.rank = rank.rank;
    rank.port.SendPacket(wire::Encode(welcome), descriptors.value_or(std::vector<SharedFd>()));
  }
  AddSet(kGlobalSet, std::move(global_set));
  Flush();
}

absl::StatusOr<std::vector<SharedFd>> LocalRanks::DescriptorsOfWelcome() const {
  HVD_ASSIGN_OR_RETURN(Fd table, ShareHostTable(context_.tree.host_of_rank()));
  HVD_ASSIGN_OR_RETURN(SharedFd signal, Duplicate(segment_->agent_signal()));
  return std::vector{std::make_shared<const Fd>(segment_->memory().TakeFd()), std::move(signal),
                     std::make_shared<const Fd>(std::move(table))};
}

void LocalRanks::AddSet(int id, std::shared_ptr<const SetSegment> segment) {
  AllowHuddles(*segment, plans_allowed_);
  SendDescriptor(std::make_shared<const Fd>(segment->memory().TakeFd()), segment->local_ranks());
  sets_.emplace(id, Set{segment, PlanTable(segment, context_.settings.cache_capacity)});
}

void LocalRanks::SendDescriptor(const SharedFd& descriptor, std::span<const int> local_ranks) {
  for (const int local_rank : local_ranks) ranks_[local_rank].port.SendPacket("+", {descriptor});
  // At once, so that one long list of deliveries does not pile up open descriptors.
  for (const int local_rank : local_ranks) Flush(ranks_[local_rank]);
}

void LocalRanks::FailToShare(const Rank& rank, const absl::Status& error) {
  if (IsGone(rank.who)) return;
  BlameHost(absl::StrCat("can't share memory with ", Describe(rank), ": ", error.message()));
}

void LocalRanks::Read() {
  for (const int local_rank : everybody_) Read(local_rank);
}

bool LocalRanks::has_unread() const {
  return std::ranges::any_of(
      ranks_, [](const Rank& rank) { return !rank.port.block().submissions.empty(); });
}

bool LocalRanks::any_waits() const {
  return std::ranges::any_of(ranks_,
                             [](const Rank& rank) { return rank.port.block().callers > 0; });
}

void LocalRanks::Read(int local_rank) {
  Rank& rank = ranks_[local_rank];
  Negotiator& negotiator = context_.negotiator;
  rank.port.Fetch();
  while (!negotiator.ended()) {
    if (rank.parked) {
      if (!context_.gpu_library.Ready()) return;
      const UseDevice device = *std::exchange(rank.parked, std::nullopt);
      negotiator.UseDevice(local_rank, {.uuid = device.uuid,
                                        .have_nccl = context_.gpu_library.nccl().ok(),
                                        .prefers_nccl = device.under_mps ||
                                                        context_.gpu_library.has_fast_network()});
    }
    auto record = rank.port.Next();
    if (!record.ok()) {
      return Blame(rank, Failure::Kind::kRankMalformed, record.status().message());
    }
    if (!record->has_value()) return;
    Match(
        **record, [&](Item& item) { Submit(local_rank, std::move(item)); },
        [&](ItemWithParcel& small) {
          Submit(local_rank, std::move(small.item), {std::move(small.parcel)});
        },
        [&](Leave&) { negotiator.Leave(local_rank); },
        [&](UseDevice& device) { rank.parked = std::move(device); },
        [&](RouteVerdict& verdict) { negotiator.Report(local_rank, std::move(verdict)); },
        [&](Blocked& blocked) { negotiator.Block(local_rank, std::move(blocked)); },
        [&](Abort& abort) { Blame(rank, Failure::Kind::kRankFailed, abort.cause); },
        [&](Mail& mail) {
          const absl::Status status = context_.post.FromRank(rank.rank, std::move(mail));
          if (status.ok()) return;
          Blame(rank, Failure::Kind::kRankMalformed, absl::StrCat("sent ", status.message()));
        },
        [&](SetTimeline& change) { context_.timeline.Change(change); },
        [&](OpTimes& times) { context_.timeline.Add(rank.rank, std::move(times)); });
  }
}

void LocalRanks::Submit(int local_rank, Item item, Cargo cargo) {
  context_.loop.owner().Check();
  // This rank has bypassed any plan of that name, so ranks that wait at the plan must be recalled.
  if (const auto set = sets_.find(item.request->set); set != sets_.end()) {
    if (item.request->signature.kind == Kind::kJoin) {
      set->second.plans.RevokeAll(recalls_);
    } else {
      set->second.plans.Revoke(item.request->name, recalls_);
    }
    Resubmit();
  }
  context_.negotiator.Submit(local_rank, std::move(item), std::move(cargo));
}

void LocalRanks::Resubmit() {
  for (PlanTable::Recall& recall : recalls_) {
    Send(recall.record, {&recall.local_rank, 1});
    context_.negotiator.Submit(recall.local_rank, std::move(recall.item));
  }
  recalls_.clear();
}

void LocalRanks::AllowHuddles(const SetSegment& segment, bool allowed) const {
  HuddleBlock* block = segment.huddle();
  if (block) block->closed = !allowed || context_.settings.cache_capacity == 0;
}

void LocalRanks::AllowPlans(bool allowed) {
  if (std::exchange(plans_allowed_, allowed) == allowed) return;
  for (auto& [id, set] : sets_) {
    AllowHuddles(*set.segment, allowed);
    if (!allowed) set.plans.RevokeAll(recalls_);
  }
  Resubmit();
}

void LocalRanks::Send(const AgentRecord& record, std::span<const int> local_ranks, bool urgent) {
  context_.loop.owner().Check();
  FrameQueue frame;
  frame.Push(record);
  for (const int local_rank : local_ranks) ranks_[local_rank].port.Send(frame, urgent);
}

void LocalRanks::Flush() {
  for (Rank& rank : ranks_) Flush(rank);
}

void LocalRanks::Flush(Rank& rank) {
  if (const absl::Status sent = rank.port.Flush(); !sent.ok()) FailToShare(rank, sent);
}

void LocalRanks::Deliver(Batch batch) {
  const int id = batch.first().set;
  Set& set = sets_.at(id);
  const std::vector<int>& members = set.segment->local_ranks();
  // A grant precedes its batch, so that every member has the plan before it reuses the name.
  if (plans_allowed_ && !batch.sizes_only &&
      !(id == kGlobalSet && context_.negotiator.any_joined())) {
    for (const Item& item : batch.items) {
      std::optional<PlanGranted> grant = set.plans.Consider(item, recalls_);
      Resubmit();
      if (grant) Send(*std::move(grant), members);
    }
  }
  const bool on_device = batch.first().signature.on_device;
  Send(std::move(batch), members, on_device);
}

void LocalRanks::Deliver(Refusal refusal, std::span<const int> local_ranks) {
  Send(std::move(refusal), local_ranks);
}

void LocalRanks::Deliver(SetAdded added, std::shared_ptr<const SetSegment> segment) {
  // Even a busy member must take its descriptor soon, or descriptors would pile up in the agent.
  const std::vector<int> members = segment ? segment->local_ranks() : std::vector<int>();
  if (segment) AddSet(added.set, std::move(segment));
  FrameQueue frame;
  frame.Push(AgentRecord(std::move(added)));
  for (const int local_rank : everybody_) {
    ranks_[local_rank].port.Send(frame, std::ranges::binary_search(members, local_rank));
  }
}

void LocalRanks::Deliver(SetFound found) {
  const auto asker = std::ranges::find(ranks_, found.rank, &Rank::rank);
  if (asker == ranks_.end()) return;
  Send(std::move(found), std::array{static_cast<int>(asker - ranks_.begin())});
}

void LocalRanks::Deliver(SetRemoved removed) {
  if (auto set = sets_.extract(removed.set)) {
    AllowHuddles(*set.mapped().segment, false);
    set.mapped().plans.RevokeAll(recalls_);
  }
  Resubmit();
  Send(removed, everybody_);
}

void LocalRanks::DeliverToMembers(int set, const AgentRecord& record) {
  Send(record, sets_.at(set).segment->local_ranks(), true);
}

void LocalRanks::Deliver(Shutdown shutdown) {
  AllowPlans(false);
  // Ranks that are not waiting must finish their work too.
  segment_->host().demand.fetch_add(1);
  Send(std::move(shutdown), everybody_, true);
}

void LocalRanks::Deliver(DeviceMemory memory, std::span<const SharedFd> descriptors,
                         std::span<const int> local_ranks) {
  context_.loop.owner().Check();
  for (const SharedFd& descriptor : descriptors) SendDescriptor(descriptor, local_ranks);
  memory.descriptors = static_cast<int>(descriptors.size());
  Send(memory, local_ranks, true);
}

void LocalRanks::Tick() {
  segment_->host().agent_ticks.fetch_add(1);
  for (auto& [id, set] : sets_) set.plans.RevokeStale(recalls_);
  Resubmit();
  if (context_.negotiator.tick() % kTicksPerSecond != 0) return;
  for (Rank& rank : ranks_) {
    CheckStopped(rank);
    CheckKernelRoom(rank);
  }
}

void LocalRanks::CheckKernelRoom(Rank& rank) {
  rank.refused_ticks = rank.port.kernel_has_no_room() ? rank.refused_ticks + kTicksPerSecond : 0;
  if (rank.refused_ticks != kStoppedWarningTicks) return;
  context_.log.Write(LogLevel::kWarning,
                     absl::StrCat(Describe(rank),
                                  " waits for shared memory, because this user's processes have "
                                  "too many descriptors in flight on sockets",
                                  LimitsBehind(ETOOMANYREFS)));
}

void LocalRanks::CheckStopped(Rank& rank) {
  const bool stopped = rank.who.process->state() == WatchedProcess::State::kStopped;
  rank.stopped_ticks = stopped ? rank.stopped_ticks + kTicksPerSecond : 0;
  const StallLimits& limits = context_.settings.negotiation.stall;
  if (limits.failure > 0 && rank.stopped_ticks > limits.failure) {
    const int64_t seconds = rank.stopped_ticks / kTicksPerSecond - 1;
    context_.negotiator.Blame({.kind = Failure::Kind::kRankStopped,
                               .suspects = {context_.tree.RankAsSuspect(rank.rank)},
                               .amount = static_cast<double>(seconds)});
  } else if (limits.warning > 0 && rank.stopped_ticks == kStoppedWarningTicks) {
    context_.log.Write(
        LogLevel::kWarning,
        absl::StrCat(Describe(rank), " is stopped, and the others will wait for it. ",
                     "To continue it: kill -CONT ", rank.who.process->pid()));
  }
}

void LocalRanks::NoticeEnd(const WatchedProcess& process) {
  for (const int local_rank : everybody_) {
    if (ranks_[local_rank].who.process.get() == &process) Lose(local_rank);
  }
}

void LocalRanks::Lose(int local_rank) {
  context_.loop.owner().Check();
  Read(local_rank);  // Its last record may be an Abort, which gives the cause.
  Rank& rank = ranks_[local_rank];
  rank.watch.reset();
  context_.negotiator.Blame(LossOf(*rank.who.process, context_.tree.RankAsSuspect(rank.rank)));
}

void LocalRanks::End(Ending ending, const std::string& cause) {
  Flush();
  HostBlock& host = segment_->host();
  host.cause[cause.copy(host.cause, sizeof(host.cause) - 1)] = '\0';
  host.ending = ending;
  for (const int local_rank : everybody_) segment_->Wake(local_rank);
}

std::vector<RankSnapshot> LocalRanks::Snapshot() const {
  std::vector<RankSnapshot> snapshots;
  for (const int local_rank : everybody_) {
    const Rank& rank = ranks_[local_rank];
    const RankBlock& block = rank.port.block();
    const Negotiator::LocalWait& wait = context_.negotiator.wait_of(local_rank);
    snapshots.push_back(
        {.rank = rank.rank,
         .pid = rank.who.process->pid(),
         .stopped = rank.stopped_ticks > 0,
         .collectives = block.submitted,
         .bytes = block.submitted_bytes,
         .waited_nanos = block.waited_nanos,
         .waits_for = wait.on,
         .waited = (context_.negotiator.tick() - wait.since) * kTick,
         .recent = rank.port.RecentNames(),
         .findings = {block.replica_differences, block.non_finite, block.straggler_cost,
                      block.link_cost,
                      std::string(block.finding, strnlen(block.finding, sizeof(block.finding)))}});
  }
  return snapshots;
}

}  // namespace hvd
