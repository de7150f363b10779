#include "daemon/generation.h"

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {

LiveGeneration::LiveGeneration(const Context& context, const Generation& generation, int host,
                               Settings settings)
    : context_(context),
      number_(generation.number),
      host_(host),
      secret_(Prove(context.token, "generation " + generation.nonce)),
      settings_(std::move(settings)),
      tree_(std::make_shared<HostTree>(generation)),
      log_(generation.hosts[host].name, settings_.log_level, settings_.log_time),
      negotiator_(tree_, host, settings_.negotiation) {}

absl::StatusOr<std::unique_ptr<LiveGeneration>> LiveGeneration::Start(
    const Context& context, const Generation& generation, int host,
    std::vector<Applicant>& applicants) {
  HVD_ASSIGN_OR_RETURN(Settings settings, Settings::Parse(generation.settings));
  std::unique_ptr<LiveGeneration> self(
      new LiveGeneration(context, generation, host, std::move(settings)));
  HVD_ASSIGN_OR_RETURN(auto memory, SharedMemory::Create(HostSegment::Bytes(applicants.size())));
  self->segment_ = std::make_shared<HostSegment>(std::move(memory), MakeSignal());
  std::vector<pid_t> pids(applicants.size());
  std::ranges::transform(applicants, pids.begin(), [](auto& it) { return it.process->pid(); });
  HVD_RETURN_IF_ERROR(self->StartEngine(generation.hosts[host].address, std::move(pids)));
  HVD_ASSIGN_OR_RETURN(
      auto global_set,
      self->engine_->AddSet(kGlobalSet, RankSet::Range(0, self->tree_->size()).List()));

  self->Link(generation);
  HVD_RETURN_IF_ERROR(self->StartTimeline());
  HVD_RETURN_IF_ERROR(self->StartAutotune());

  const int signal = self->segment_->agent_signal();
  self->signal_watch_.emplace(context.loop, signal, [signal] { ClearSignal(signal); });
  self->ranks_.emplace(
      LocalRanks::Context{context.loop, context.gpu_library, self->negotiator_, *self->tree_,
                          self->settings_, self->log_, host, *self->timeline_},
      self->segment_, std::exchange(applicants, {}));
  // Standing plans would hide the steps of a job on one host from the autotuner.
  self->ranks_->AllowPlans(!self->autotune_ || self->tree_->host_count() > 1);
  self->ranks_->Welcome(generation.number, std::move(global_set));
  self->log_.Write(LogLevel::kInfo,
                   absl::StrCat("generation ", generation.number, " has ", self->tree_->size(),
                                " ranks on ", self->tree_->host_count(), " hosts"));
  return self;
}

absl::Status LiveGeneration::StartEngine(const std::string& address, std::vector<pid_t> rank_pids) {
  Engine::Options options{
      .segment = segment_,
      .tree = tree_,
      .host = host_,
      .rank_pids = std::move(rank_pids),
      .settings = settings_,
      .address = address,
      .secret = secret_,
      .open_store = [this] { return context_.rendezvous->OpenStore(number_); },
      .on_error = [this](const absl::Status& error) { Post([this, error] { Suspect(error); }); },
      .on_device_window =
          [this](const std::vector<int>& local_ranks, Fd window) {
            Post([this, local_ranks, window = std::make_shared<Fd>(std::move(window))] {
              ranks_->DeliverDeviceWindow(*window, local_ranks);
            });
          }};
  HVD_ASSIGN_OR_RETURN(engine_, Engine::Start(std::move(options), context_.gpu_library));
  return absl::OkStatus();
}

absl::Status LiveGeneration::StartTimeline() {
  timeline_.emplace(TimelineRelay::Context{
      context_.loop, *tree_, *segment_, log_, host_,
      settings_.use_oneccl ? Activity::Type::kOneCcl : Activity::Type::kGloo,
      [this](int host, TimelineMessage message) { links_.at(host).Send(std::move(message)); },
      [this](Collator& collator) { engine_->CollectExchanges(collator); },
      [this](const std::string& path) { return OwnPath(path); }});
  if (settings_.has_timeline) segment_->host().timeline = TimelineState::kReady;
  if (settings_.timeline.path.empty()) return absl::OkStatus();
  return timeline_->Start(settings_.timeline);
}

absl::Status LiveGeneration::StartAutotune() {
  if (!settings_.autotune || !negotiator_.scheduler()) return absl::OkStatus();
  TunerOptions options = *settings_.autotune;
  if (tree_->host_count() == 1) options.choices = {options.choices[kFusionBytes]};
  HVD_ASSIGN_OR_RETURN(autotune_, Autotune::Start(options, OwnPath(settings_.autotune_log),
                                                  *negotiator_.scheduler(), log_));
  return absl::OkStatus();
}

std::string LiveGeneration::OwnPath(const std::string& path) const {
  if (path.empty() || !settings_.elastic || number_ == 1) return path;
  std::filesystem::path own = path;
  return own.replace_extension(absl::StrCat(number_, own.extension().string()));
}

void LiveGeneration::Post(std::function<void()> task) {
  context_.loop.Post([running = std::weak_ptr(running_), task = std::move(task)] {
    if (const auto alive = running.lock(); alive && *alive) task();
  });
}

void LiveGeneration::Link(const Generation& generation) {
  for (const int host : negotiator_.Neighbours()) {
    const auto on_broken = [this, host](const std::string& what) {
      negotiator_.Fail(absl::StrCat("the agent on host ", tree_->names()[host], " ", what));
    };
    TreeLink::Events events{.on_bytes = [this, host] { negotiator_.Hear(host); },
                            .on_message =
                                [this, host](Message message) {
                                  auto* note = std::get_if<TimelineMessage>(&message);
                                  if (!note) return negotiator_.Receive(host, std::move(message));
                                  if (timeline_) timeline_->Receive(host, std::move(*note));
                                },
                            .on_broken = on_broken};
    TreeLink& link =
        links_.try_emplace(host, context_.loop, settings_.cache_capacity, std::move(events))
            .first->second;
    if (host > host_) continue;  // A child connects to its parent.
    absl::StatusOr<Fd> socket =
        ConnectTcp(generation.hosts[host].address, generation.hosts[host].port);
    if (socket.ok()) {
      const Greeting greeting = Greeting::Make(number_, host_, secret_);
      link.Attach(*std::move(socket), &greeting);
    } else {
      on_broken(absl::StrCat("can't be reached: ", socket.status().message()));
    }
  }
}

void LiveGeneration::Adopt(const Greeting& greeting, Fd socket) {
  if (!greeting.Proves(secret_) || greeting.host <= host_) return;
  const auto link = links_.find(static_cast<int>(greeting.host));
  if (link != links_.end() && !link->second.attached()) link->second.Attach(std::move(socket));
}

bool LiveGeneration::Work() {
  if (ended()) return true;
  std::atomic<bool>& asleep = segment_->host().agent_asleep;
  asleep = false;
  ranks_->Read();
  timeline_->Work();
  Act();
  if (ended()) return true;
  ranks_->Flush();
  asleep = true;
  const Scheduler* scheduler = negotiator_.scheduler();
  return !ranks_->has_unread() && !(scheduler && scheduler->has_waiting() && !engine_->busy());
}

void LiveGeneration::Act() {
  // A delivery can recall a plan, which is a submission and may lead to more deliveries.
  for (bool more = true; more && !ended();) {
    // While the network is busy, small tensors lose nothing by waiting for others to fuse with.
    const int64_t chunk = autotune_ ? autotune_->chunk_bytes() : settings_.geometry.chunk_bytes;
    Negotiator::Actions actions = negotiator_.TakeActions(engine_->busy() ? chunk : 0);
    for (const auto& [host, message] : actions.letters) {
      // The root listens no longer than until the farewell.
      if (negotiator_.closing() && std::holds_alternative<Ready>(message)) timeline_->Drain();
      links_.at(host).Send(message);
    }
    for (auto& [host, link] : links_) link.Flush();
    for (const std::string& warning : actions.warnings) log_.Write(LogLevel::kWarning, warning);
    more = !actions.deliveries.empty();
    for (Negotiator::Delivery& delivery : actions.deliveries) {
      if (const absl::Status status = Deliver(delivery); !status.ok()) {
        actions.failure = actions.failure.value_or(
            absl::StrCat("on host ", tree_->names()[host_], ": ", status.message()));
        for (auto& [host, link] : links_) link.Send(Failure{*actions.failure});
        for (auto& [host, link] : links_) link.Flush();
        break;
      }
    }
    if (actions.failure) End(Ending::kFailed, *actions.failure);
  }
}

absl::Status LiveGeneration::Deliver(Negotiator::Delivery& delivery) {
  absl::Status status;
  Match(
      delivery.entry,
      [&](Batch& batch) {
        Tune(batch);
        if (!ranks_->HasMemberOf(batch.first().set)) return;
        status = engine_->Run(batch);
        if (status.ok()) ranks_->Deliver(std::move(batch));
      },
      [&](Refusal& refusal) { ranks_->Deliver(std::move(refusal), delivery.refused); },
      [&](AllJoined& joined) { ranks_->Deliver(joined); },
      [&](SetAdded& added) {
        auto segment = engine_->AddSet(added.set, added.ranks);
        status = segment.status();
        if (status.ok()) ranks_->Deliver(std::move(added), *std::move(segment));
      },
      [&](SetFound& found) { ranks_->Deliver(std::move(found)); },
      [&](SetRemoved& removed) {
        engine_->RemoveSet(removed.set);
        ranks_->Deliver(removed);
      },
      [&](DevicesChosen& chosen) { status = ChooseDevices(std::move(chosen)); },
      [&](Shutdown& shutdown) {
        shutdown_message_ = shutdown.message;
        ranks_->Deliver(std::move(shutdown));
      },
      [&](Finished&) { End(Ending::kShutDown, shutdown_message_); }, [](Clash&) {});
  return status;
}

absl::Status LiveGeneration::ChooseDevices(DevicesChosen chosen) {
  if (!ranks_->HasMemberOf(chosen.set)) return absl::OkStatus();
  HVD_ASSIGN_OR_RETURN(const bool through_host, engine_->ChooseDevices(chosen));
  GpuLibrary& library = context_.gpu_library;
  if (through_host && !std::exchange(noted_no_nccl_, true)) {
    const bool missing_here = library.Ready() && !library.nccl().ok();
    log_.Write(LogLevel::kWarning,
               absl::StrCat("GPU tensors go through host memory, which is slower, because NCCL is "
                            "missing: ",
                            missing_here ? library.nccl().message() : "see the other hosts"));
  }
  ranks_->Deliver(std::move(chosen));
  return absl::OkStatus();
}

void LiveGeneration::Tune(const Batch& batch) {
  if (!autotune_) return;
  autotune_->Scheduled(batch);
  if (autotune_->done()) ranks_->AllowPlans(true);
}

void LiveGeneration::Suspect(const absl::Status& error) {
  if (suspicion_) return;
  // A connection usually breaks because something else has failed, of which word is on its way.
  const int64_t grace = absl::IsUnavailable(error) && !links_.empty() ? 4 : 0;
  suspicion_.emplace(absl::StrCat("on host ", tree_->names()[host_], ": ", error.message()),
                     negotiator_.tick() + grace);
  if (grace == 0) negotiator_.Fail(suspicion_->first);
}

void LiveGeneration::Tick() {
  if (ended()) return;
  ranks_->Tick();
  negotiator_.Tick();
  if (suspicion_ && negotiator_.tick() >= suspicion_->second) negotiator_.Fail(suspicion_->first);
}

void LiveGeneration::NoticeEnd(const WatchedProcess& process) {
  if (ended()) return;
  ranks_->NoticeEnd(process);
  Act();
}

void LiveGeneration::NoticeHostUpdates(uint32_t updates) {
  if (!ended()) segment_->host().host_updates.fetch_or(updates);
}

void LiveGeneration::Fail(const std::string& cause) {
  negotiator_.Fail(cause);
  Act();
}

void LiveGeneration::End(Ending ending, const std::string& cause) {
  if (ended()) return;
  negotiator_.Fail(cause);
  // Before the ranks hear of the end, so that they find the file complete.
  timeline_->Drain();
  timeline_.reset();
  ranks_->End(ending, cause);
  const bool failed = ending == Ending::kFailed;
  if (failed) {
    log_.Write(LogLevel::kInfo, absl::StrCat("generation ", number_, " has failed: ", cause));
  }
  std::string details;
  for (const RankSnapshot& rank : ranks_->Snapshot()) {
    absl::StrAppend(&details, "rank ", rank.rank, " ", rank.recent, "\n");
  }
  // A rank that dies of an exception shuts down in good order, and only its exit code tells.
  context_.rendezvous->ReportEnd(number_, failed ? cause : "", details, shutdown_message_);
  *running_ = false;
  ranks_.reset();
  signal_watch_.reset();
  segment_.reset();
  reaper_ = std::jthread([engine = std::move(engine_)]() mutable { engine.reset(); });
}

GenerationSnapshot LiveGeneration::Snapshot() const {
  return {number_, tree_->names(), host_, tree_->size(),
          ended() ? std::vector<RankSnapshot>() : ranks_->Snapshot()};
}

}  // namespace hvd
