#include "daemon/generation.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "daemon/exchange/network_report.h"
#include "daemon/ranks/histories.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"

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
      gate_(std::make_shared<LoopGate>(context.loop)),
      negotiator_(tree_, host, settings_.negotiation),
      neighbours_({context.loop, negotiator_, symptoms_, *tree_, settings_.negotiation, host,
                   secret_,
                   [this](int from, TimelineMessage message) {
                     if (timeline_) timeline_->Receive(from, std::move(message));
                   },
                   [this](int from, Mail mail) { OnMail(from, std::move(mail)); }}) {}

absl::StatusOr<std::unique_ptr<LiveGeneration>> LiveGeneration::Start(
    const Context& context, const Generation& generation, int host,
    std::vector<Applicant>& applicants) {
  HVD_ASSIGN_OR_RETURN(Settings settings,
                       Settings::Parse(generation.settings, generation.hosts.size()));
  std::unique_ptr<LiveGeneration> self(
      new LiveGeneration(context, generation, host, std::move(settings)));
  HVD_ASSIGN_OR_RETURN(auto memory, SharedMemory::Create(HostSegment::Bytes(applicants.size())));
  self->segment_ = std::make_shared<HostSegment>(std::move(memory), MakeSignal());
  for (const Applicant& rank : applicants) self->rank_pids_.push_back(rank.process->pid());
  const int local_size = static_cast<int>(applicants.size());
  HVD_ASSIGN_OR_RETURN(const auto post_memory, SharedMemory::Create(PostSegment::Bytes(
                                                   local_size, self->tree_->host_count())));
  HVD_RETURN_IF_ERROR(self->StartEngine(generation.hosts[host].address,
                                        std::make_shared<PostSegment>(post_memory, local_size)));
  self->StartPost();
  HVD_ASSIGN_OR_RETURN(
      auto global_set,
      self->engine_->AddSet(kGlobalSet, RankSet::Range(0, self->tree_->size()).List()));

  self->neighbours_.Open(generation, self->settings_.cache_capacity, context.tree_key);
  if (context.probe) self->probes_.emplace(context.loop, generation, host);
  HVD_RETURN_IF_ERROR(self->StartTimeline());
  HVD_ASSIGN_OR_RETURN(auto autotune, self->StartAutotune());

  const int signal = self->segment_->agent_signal();
  self->signal_watch_.emplace(context.loop, signal, [signal] { ClearSignal(signal); });
  self->ranks_.emplace(
      LocalRanks::Context{context.loop, *context.gpu_library, self->negotiator_, *self->tree_,
                          self->settings_, self->log_, host, *self->timeline_, *self->post_},
      self->segment_, std::exchange(applicants, {}));
  // Standing plans would hide the steps of a job on one host from the autotuner.
  self->ranks_->AllowPlans(!autotune || self->tree_->host_count() > 1);
  self->dispatcher_.emplace(
      Dispatcher::Context{self->negotiator_, *self->engine_, *self->ranks_, self->settings_},
      std::move(autotune));
  self->ranks_->Welcome(generation.number, std::move(global_set));
  WarnOfIdleRdma(generation, host, self->settings_, self->log_);
  self->ranks_->SharePost(std::make_shared<const Fd>(post_memory->TakeFd()));
  self->log_.Write(LogLevel::kInfo,
                   absl::StrCat("generation ", generation.number, " has ", self->tree_->size(),
                                " ranks on ", self->tree_->host_count(), " hosts"));
  return self;
}

absl::Status LiveGeneration::StartEngine(const std::string& address,
                                         std::shared_ptr<const PostSegment> post) {
  // The engine may outlive this object, so its threads reach it only through the gate.
  Engine::Options options{
      .segment = segment_,
      .post = std::move(post),
      .tree = tree_,
      .host = host_,
      .rank_pids = rank_pids_,
      .settings = settings_,
      .address = address,
      .secret = secret_,
      .open_store = [this] { return context_.rendezvous->OpenStore(number_); },
      .on_peer = [this, gate = gate_](
                     const PeerEvent& event) { gate->Post([this, event] { OnPeer(event); }); },
      .on_error =
          [this, gate = gate_](const absl::Status& error) {
            gate->Post([this, error] { OnEngineError(error); });
          },
      .on_device_memory =
          [this, gate = gate_](const DeviceMemory& memory, const std::vector<SharedFd>& descriptors,
                               const std::vector<int>& local_ranks) {
            gate->Post([=, this] { ranks_->Deliver(memory, descriptors, local_ranks); });
          },
      .on_verdict =
          [this, gate = gate_](int local_rank, const RouteVerdict& verdict) {
            gate->Post([=, this] { negotiator_.Report(local_rank, verdict); });
          }};
  HVD_ASSIGN_OR_RETURN(engine_, Engine::Start(std::move(options), *context_.gpu_library));
  return absl::OkStatus();
}

void LiveGeneration::StartPost() {
  post_.emplace(PostRelay::Context{
      .tree = *tree_,
      .host = host_,
      .send =
          [this](int host, Mail mail) {
            vigil_.Extend();
            neighbours_.Send(host, std::move(mail));
          },
      .deliver = [this](int local_rank, Mail mail,
                        bool summons) { ranks_->Deliver(std::move(mail), local_rank, summons); },
      .ship =
          [this](const Shipment& shipment, int local_rank, int other_host) {
            vigil_.End();
            const absl::Status status = engine_->Ship(shipment, local_rank, other_host);
            if (!status.ok()) negotiator_.Fail(HostError(status));
          }});
}

void LiveGeneration::OnMail(int neighbour, Mail mail) {
  if (ended() || negotiator_.ended()) return;
  vigil_.Extend();
  const absl::Status status = post_->FromNeighbour(neighbour, std::move(mail));
  if (status.ok()) return;
  negotiator_.Blame({.kind = Failure::Kind::kAgentMalformed,
                     .suspects = {tree_->HostAsSuspect(neighbour)},
                     .details = std::string(status.message())});
}

absl::Status LiveGeneration::StartTimeline() {
  timeline_.emplace(TimelineRelay::Context{
      context_.loop, *tree_, *segment_, log_, host_,
      settings_.use_oneccl ? Activity::Type::kOneCcl : Activity::Type::kGloo,
      [this](int host, TimelineMessage message) { neighbours_.Send(host, std::move(message)); },
      [this](Collator& collator) { engine_->CollectExchanges(collator); },
      [this](const std::string& path) { return OwnPath(path); }});
  if (settings_.has_timeline) segment_->host().timeline = TimelineState::kReady;
  if (settings_.timeline.path.empty()) return absl::OkStatus();
  return timeline_->Start(settings_.timeline);
}

absl::StatusOr<std::unique_ptr<Autotune>> LiveGeneration::StartAutotune() {
  if (!settings_.autotune || !negotiator_.scheduler()) return nullptr;
  TunerOptions options = *settings_.autotune;
  if (tree_->host_count() == 1) options.choices = {options.choices[kFusionBytes]};
  return Autotune::Start(options, OwnPath(settings_.autotune_log), *negotiator_.scheduler(), log_);
}

std::string LiveGeneration::OwnPath(const std::string& path) const {
  if (path.empty() || !settings_.elastic || number_ == 1) return path;
  std::filesystem::path own = path;
  return own.replace_extension(absl::StrCat(number_, own.extension().string()));
}

bool LiveGeneration::Work() {
  context_.loop.owner().Check();
  if (ended()) return true;
  std::atomic<bool>& asleep = segment_->host().agent_asleep;
  if (asleep) asleep = false;
  const bool asked = ranks_->has_unread();
  if (asked && (ranks_->any_waits() || vigil_.Lasts(false))) vigil_.Extend();
  ranks_->Read();
  timeline_->Work();
  const bool answered = Act();
  if (ended()) return true;
  ranks_->Flush();
  if (!neighbours_.empty() && vigil_.Lasts(ranks_->any_waits())) {
    // A rank may need this processor. But right after sending, a neighbour's part is often there.
    if (answered || !asked) sched_yield();
    return false;
  }
  asleep = true;
  const Scheduler* scheduler = negotiator_.scheduler();
  return !ranks_->has_unread() && !(scheduler && scheduler->has_waiting() && !engine_->busy());
}

bool LiveGeneration::Act() {
  context_.loop.owner().Check();
  bool delivered = false;
  // A delivery can recall a plan, which is a submission and may lead to more deliveries.
  for (bool more = true; more && !ended();) {
    Negotiator::Actions actions = negotiator_.TakeActions(dispatcher_->BytesToKeepBack());
    for (const auto& [host, message] : actions.messages) {
      // The root takes no timeline records after the ranks' farewell, so they must go first.
      if (negotiator_.closing() && std::holds_alternative<Ready>(message)) timeline_->Drain();
      neighbours_.Send(host, message);
    }
    neighbours_.Flush();
    for (const std::string& warning : actions.warnings) log_.Write(LogLevel::kWarning, warning);
    more = !actions.deliveries.empty();
    delivered |= more;
    for (Negotiator::Delivery& delivery : actions.deliveries) {
      if (std::holds_alternative<Finished>(delivery.entry)) {
        End(Ending::kShutDown, negotiator_.departure().value_or(Failure{}));
        return true;
      }
      if (const auto* batch = std::get_if<Batch>(&delivery.entry)) {
        const bool is_answer = !batch->cargo.empty() || batch->first().signature.tensors.empty();
        is_answer ? vigil_.Extend() : vigil_.End();
      }
      if (const absl::Status status = dispatcher_->Dispatch(delivery); !status.ok()) {
        // Not through the negotiator, which may have ended further on in these same actions.
        actions.failure = actions.failure.value_or(HostError(status));
        neighbours_.SendToAll(*actions.failure);
        neighbours_.Flush();
        break;
      }
    }
    if (actions.failure) End(Ending::kFailed, *actions.failure);
  }
  return delivered;
}

void LiveGeneration::OnPeer(const PeerEvent& event) {
  context_.loop.owner().Check();
  peer_names_.With(event.host, [this, event, tick = negotiator_.tick()](const std::string& name) {
    symptoms_.NoteConnection({name, event.opened_here, event.status.ok()}, tick);
    if (event.status.ok()) return;
    symptoms_.Add({.kind = Failure::Kind::kConnectionBroken,
                   .suspects = {{name}},
                   .details = std::string(event.status.message())},
                  tick);
  });
}

void LiveGeneration::OnEngineError(const absl::Status& error) {
  context_.loop.owner().Check();
  // These are the codes of a library that has lost a peer, and of a store whose generation has
  // ended.
  if ((absl::IsUnavailable(error) || absl::IsAborted(error)) && !neighbours_.empty()) {
    // This host is no more of a suspect than the peer, which the library does not name.
    symptoms_.Add({.kind = Failure::Kind::kConnectionBroken,
                   .details = std::string(error.message()),
                   .reporter = tree_->names()[host_]},
                  negotiator_.tick());
  } else {
    negotiator_.Fail(HostError(error));
  }
}

Failure LiveGeneration::HostError(const absl::Status& error) const {
  return {.kind = Failure::Kind::kHostError,
          .suspects = {tree_->HostAsSuspect(host_)},
          .details = std::string(error.message()),
          .reporter = tree_->names()[host_]};
}

void LiveGeneration::Tick() {
  context_.loop.owner().Check();
  if (ended()) return;
  ranks_->Tick();
  negotiator_.Tick();
  peer_names_.Tick();
  const DeviceWatch::Verdict gpus = engine_->WatchGpus();
  if (!gpus.warning.empty()) log_.Write(LogLevel::kWarning, gpus.warning);
  if (gpus.failure) negotiator_.Blame(*gpus.failure);
  if (auto symptom = symptoms_.Due(negotiator_.tick())) negotiator_.Blame(*std::move(symptom));
}

void LiveGeneration::NoticeEnd(const WatchedProcess& process) {
  if (ended()) return;
  ranks_->NoticeEnd(process);
  Act();
}

void LiveGeneration::NoticeHostUpdates(uint32_t updates) {
  if (!ended()) segment_->host().host_updates.fetch_or(updates);
}

void LiveGeneration::Blame(Failure failure) {
  negotiator_.Blame(std::move(failure));
  Act();
}

void LiveGeneration::Fail(Failure failure) {
  negotiator_.Fail(std::move(failure));
  Act();
}

void LiveGeneration::End(Ending ending, const Failure& cause) {
  context_.loop.owner().Check();
  negotiator_.Fail(cause);
  // Before the ranks hear of the end, so that they find the file complete.
  timeline_->Drain();
  timeline_.reset();
  const std::string message = Describe(cause);
  ranks_->End(ending, message);
  if (ending == Ending::kFailed) {
    log_.Write(LogLevel::kInfo, absl::StrCat("generation ", number_, " has failed: ", message));
  }
  Report(ending, cause);
  dispatcher_.reset();
  ranks_.reset();
  signal_watch_.reset();
  RetireEngine();
}

void LiveGeneration::Report(Ending ending, const Failure& cause) {
  // A rank that dies of an exception shuts down in good order, so the launcher needs the departure.
  rendezvous::Report report{.generation = number_, .departure = negotiator_.departure()};
  if (ending == Ending::kFailed) report.failure = cause;
  report.details = DescribeHistories(ranks_->Snapshot());
  lost_unknown_peer_ = cause.kind == Failure::Kind::kConnectionBroken && cause.suspects.empty();
  if (cause.IsAboutConnection() || lost_unknown_peer_) {
    neighbours_.Testify();
    if (probes_) probes_->Testify(symptoms_);
    const bool found_here = !lost_unknown_peer_ && cause.reporter == tree_->names()[host_];
    report.connections =
        symptoms_.Evidence(negotiator_.tick(), found_here ? cause.suspects.front().host : "");
  }
  context_.rendezvous->Send(std::move(report));
}

void LiveGeneration::RetireEngine() {
  gate_->Close();
  if (engine_) context_.reaper.Add(std::move(engine_), context_.gpu_library);
}

bool LiveGeneration::WasTold(pid_t pid) const {
  const auto found = std::ranges::find(rank_pids_, pid);
  return found != rank_pids_.end() &&
         segment_->rank(static_cast<int>(found - rank_pids_.begin())).told_of_end;
}

GenerationSnapshot LiveGeneration::Snapshot() const {
  context_.loop.owner().Check();
  return {number_, tree_->names(), host_, tree_->size(),
          ended() ? std::vector<RankSnapshot>() : ranks_->Snapshot()};
}

}  // namespace hvd
