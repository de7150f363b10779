#include "launcher/job/fleet.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "launcher/supervisor/supervisor.h"
#include "launcher/system/environment.h"
#include "platform/crypto.h"
#include "platform/routes.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"
#include "proto/encryption.h"
#include "rendezvous/job_credentials.h"

namespace hvd::launcher {
namespace {

constexpr char kLoopback[] = "127.0.0.1";

}  // namespace

Fleet::Fleet(EventLoop& loop, const Options& options, const Attempt& attempt, Handlers handlers)
    : loop_(loop),
      options_(options),
      handlers_(std::move(handlers)),
      job_("hvdrun-" + RandomHex(8)),
      token_(RandomHex(32)),
      input_(options.exchange_fd ? std::optional(Contents(*options.exchange_fd)) : std::nullopt),
      torchrun_{.id = job_, .restart_count = attempt.number},
      replaces_ranks_(attempt.restarts_left > 0) {}

absl::Status Fleet::Serve(const Workers& workers, const rendezvous::Policy& policy) {
  // A discovery script that lists this machine by its public name may list other machines later.
  const auto confines = [&](const std::string& host) {
    return options_.discovery_script.empty() ? IsLocal(host) : IsLoopbackName(host);
  };
  one_machine_ =
      std::ranges::all_of(workers,
                          [&](const auto& entry) { return confines(entry.second.slot.host); }) &&
      ((!options_.elastic && options_.max_restarts == 0) ||
       std::ranges::all_of(options_.hosts, confines, &HostSlots::name));
  if (!options_.elastic) first_host_ = workers.begin()->second.slot.host;
  // Each host takes three descriptors.
  if (rlimit files{}; !one_machine_ && getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  std::string listen_on = kLoopback;
  if (one_machine_) {
    addresses_ = {listen_on};
  } else if (const auto named = AddressOfInterface(options_.interfaces); named.ok()) {
    addresses_ = {listen_on = *named};
  } else {
    listen_on = "::";
    addresses_ = OutwardAddresses();
    if (addresses_.empty()) addresses_ = {kLoopback};
  }
  const auto on_news = [this](rendezvous::News news) {
    loop_.Post([this, news = std::move(news)] { handlers_.on_event(news); });
  };
  HVD_ASSIGN_OR_RETURN(server_,
                       RendezvousServer::Start(listen_on, 0, {job_, token_, policy, on_news}));
  return absl::OkStatus();
}

void Fleet::Edit(const action::Edit& edit) {
  became_elastic_ |= std::holds_alternative<action::BecomeElastic>(edit);
  if (server_ != nullptr) server_->Edit(job_, [&](auto& job, auto& out) { Apply(edit, job, out); });
}

void Fleet::Close(const std::string& host) {
  unannounced_.erase(host);
  loop_.Post([] {});  // A link that has yet to connect is over at the next Poll().
  if (host == first_host_ && torchrun_.master.port != 0 && running_on_first_host_ == 0) {
    first_host_is_done_ = true;
  } else if (const auto link = links_.find(host); link != links_.end()) {
    link->second->Stop();
  }
  CloseStoreHostIfLast();
}

// Other hosts' ranks may use the store after rank 0 has ended.
void Fleet::CloseStoreHostIfLast() {
  const auto needs_store = [&](const auto& entry) {
    return entry.first != first_host_ && !entry.second->stopping();
  };
  if (!first_host_is_done_ || std::ranges::any_of(links_, needs_store)) return;
  first_host_is_done_ = false;
  if (const auto link = links_.find(first_host_); link != links_.end()) link->second->Stop();
}

void Fleet::Interrupt(int signal) {
  for (const auto& [host, link] : links_) link->Stop(signal);
}

void Fleet::Send(const std::string& host, const wire::Order& order) {
  const auto link = links_.find(host);
  if (link != links_.end() && link->second->route()) link->second->Send(order);
}

void Fleet::Broadcast(const wire::Order& order) {
  for (const auto& [host, link] : links_) Send(host, order);
}

void Fleet::Poll(Clock::time_point now) {
  CloseStoreHostIfLast();
  for (auto next = links_.begin(); next != links_.end();) {
    const auto entry = next++;
    entry->second->Poll(now);
    if (!entry->second->over()) continue;
    const std::string host = entry->first;
    links_.erase(entry);
    unannounced_.erase(host);
    handlers_.on_event(event::HostClosed{host});
  }
  if (!unannounced_.empty()) AnnounceReadyHosts();
}

wire::StatusAnswer Fleet::Describe(const Generation& generation) const {
  const std::string target =
      server_ == nullptr ? "" : Endpoint{addresses_.front(), server_->port()}.ToString();
  RendezvousOptions access{.target = target, .job = job_, .token = token_};
  if (AsksForEncryption(generation.settings)) {
    // Without the credentials hvdctl gets no target, or it would read the status in clear.
    access.credentials = JobCredentials(token_).value_or("");
    if (access.credentials.empty()) access.target.clear();
  }
  return DescribeJob(access, generation);
}

bool Fleet::IsLocal(const std::string& host) {
  const auto [entry, is_new] = local_.try_emplace(host, false);
  if (is_new) {
    entry->second = host == Lookup(options_.environment, "SLURMD_NODENAME") || IsThisMachine(host);
  }
  return entry->second;
}

void Fleet::Open(const std::string& host) {
  const bool local = IsLocal(host);
  if (one_machine_ && !local) {
    handlers_.on_event(event::HostLost{{Failure::Kind::kSupervisorFailed,
                                        {{host}},
                                        "the job began on loopback alone; have the discovery "
                                        "script list this machine by its name"}});
    handlers_.on_event(event::HostClosed{host});
    return;
  }
  Variables variables = options_.environment;
  // Local workers still inherit these.
  std::erase_if(variables, [](const auto& entry) { return StaysOnThisMachine(entry.first); });
  variables["HVD_JOB_ID"] = job_;
  variables["HVD_JOB_TOKEN"] = token_;
  variables["HOROVOD_GLOO_RENDEZVOUS_PORT"] = absl::StrCat(server_->port());
  variables["HOROVOD_CONTROLLER"] = "gloo";
  variables.try_emplace("HOROVOD_CPU_OPERATIONS", "gloo");
  variables["PYTHONUNBUFFERED"] = "1";

  wire::Order order;
  wire::Order::Setup& setup = *order.mutable_setup();
  setup.set_job(job_);
  setup.set_host(host);
  std::error_code ignored;
  setup.set_directory(std::filesystem::current_path(ignored));
  for (const std::string& word : options_.command) setup.add_command(word);
  for (const std::string& entry : Assignments(variables)) setup.add_environment(entry);
  for (const std::string& address : addresses_) setup.add_addresses(address);
  setup.set_port(local ? 0 : server_->port());
  setup.set_interfaces(options_.interfaces);
  setup.set_mps(options_.mps);
  setup.set_elastic(options_.elastic || became_elastic_);
  setup.set_replaces_ranks(replaces_ranks_);
  setup.set_serves_store(host == first_host_ && ServesStore(options_));
  setup.set_grace_seconds(options_.grace.count());
  if (input_) setup.set_input(*input_);
  links_[host] = std::make_unique<HostLink>(
      loop_, options_, host, local,
      [this, host](const wire::Event& event) { OnSupervisorEvent(host, event); });
  links_[host]->Send(order);
  unannounced_.insert(host);
}

void Fleet::OnSupervisorEvent(const std::string& host, const wire::Event& event) {
  if (event.has_output()) {
    handlers_.on_output(event.output());
  } else if (event.has_request()) {
    handlers_.on_request(event.request());
  } else if (event.has_note()) {
    handlers_.on_note(event.note());
  } else if (event.has_ready() && host == first_host_) {
    torchrun_.master = {event.address(), event.store_port()};
  } else if (event.has_exit()) {
    running_on_first_host_ -= host == first_host_;
    handlers_.on_event(event::Exited{event.exit().worker(), event.exit().wait_status()});
  } else if (event.has_leaving()) {
    handlers_.on_event(event::HostPreempted{host});
  } else if (event.has_agent_gone()) {
    handlers_.on_event(
        event::AgentLost{{Failure::Kind::kSupervisorFailed, {{host}}, event.agent_gone()}});
  } else if (event.has_fatal()) {
    handlers_.on_event(event::HostLost{{FatalKindOf(event), {{host}}, event.fatal()}});
  }
}

void Fleet::AnnounceReadyHosts() {
  // An agent listens on the address by which it reaches the rendezvous. So the agents on this
  // machine wait for an address that another machine is known to reach.
  bool all_answered = true;
  for (const auto& [host, link] : links_) {
    all_answered = all_answered && (link->route() || link->stopping());
    if (local_route_.empty() && !link->local()) local_route_ = link->route().value_or("");
  }
  if (local_route_.empty() && all_answered) local_route_ = addresses_.front();
  std::erase_if(unannounced_, [&](const std::string& host) {
    const HostLink& link = *links_.at(host);
    if (!link.route() || link.stopping() || (link.local() && local_route_.empty())) return false;
    handlers_.on_event(event::HostReady{host});
    return true;
  });
}

void Fleet::NumberHosts(const Workers& workers) {
  for (const auto& [id, worker] : workers) {
    host_numbers_.try_emplace(worker.slot.host, host_numbers_.size());
  }
  torchrun_.host_count = static_cast<int>(host_numbers_.size());
}

Variables Fleet::VariablesOf(const Worker& worker) {
  Variables variables =
      TorchrunVariables(options_, torchrun_, worker.placement, host_numbers_[worker.slot.host]);
  variables.insert(worker.placement.begin(), worker.placement.end());
  return variables;
}

void Fleet::Seat(const WorkerIds& ids, const Workers& workers) {
  for (const int64_t id : ids) {
    wire::Order order;
    order.mutable_seat()->set_worker(id);
    for (const std::string& entry : Assignments(VariablesOf(workers.at(id)))) {
      order.mutable_seat()->add_environment(entry);
    }
    Send(workers.at(id).slot.host, order);
  }
}

void Fleet::Kill(const WorkerIds& ids, const Workers& workers) {
  for (const int64_t id : ids) {
    wire::Order order;
    order.set_kill(id);
    Send(workers.at(id).slot.host, order);
  }
}

void Fleet::Start(const WorkerIds& ids, const Workers& workers, const wire::Order::Start& common) {
  std::map<std::string, int> ranks_on_machine;  // This machine is "".
  for (const auto& [id, worker] : workers) {
    if (worker.active()) ++ranks_on_machine[IsLocal(worker.slot.host) ? "" : worker.slot.host];
  }
  NumberHosts(workers);
  if (!options_.elastic && IsLocal(first_host_)) torchrun_.master.host = local_route_;
  for (const int64_t id : ids) {
    const Worker& worker = workers.at(id);
    HostLink& link = *links_.at(worker.slot.host);
    running_on_first_host_ += worker.slot.host == first_host_;
    Variables variables = worker.role == Worker::Role::kSpare
                              ? Variables{{"HVD_SPARE", "1"},
                                          {"HVD_WORKER_ID", absl::StrCat(id)},
                                          {"HOROVOD_HOSTNAME", worker.slot.host},
                                          {"TORCHELASTIC_RUN_ID", job_}}
                              : VariablesOf(worker);
    if (became_elastic_) variables["HOROVOD_ELASTIC"] = "1";
    wire::Order order;
    wire::Order::Start& start = *order.mutable_start() = common;
    start.set_worker(id);
    start.set_reads_input(options_.stdin_rank == id);
    for (const std::string& entry : Assignments(variables)) start.add_environment(entry);
    start.set_rendezvous_address(link.local() ? local_route_ : link.route().value_or(""));
    start.set_ranks_on_machine(ranks_on_machine[link.local() ? "" : worker.slot.host]);
    link.Send(order);
  }
}

}  // namespace hvd::launcher
