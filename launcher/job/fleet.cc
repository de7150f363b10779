#include "launcher/job/fleet.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "launcher/system/environment.h"
#include "platform/crypto.h"
#include "platform/routes.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd::launcher {
namespace {

constexpr char kLoopback[] = "127.0.0.1";

// These describe one machine or one shell. Local workers inherit them all the same.
bool StaysHere(const std::string& name) {
  return absl::StartsWith(name, "BASH_FUNC_") || absl::EndsWith(name, "CUDA_VISIBLE_DEVICES") ||
         name == "OLDPWD" || name == "HOROVOD_SECRET_KEY" || name == "SLURMD_NODENAME" ||
         name == "SLURM_NODEID";
}

}  // namespace

Fleet::Fleet(EventLoop& loop, const Options& options, Roster& roster, Events events)
    : loop_(loop),
      options_(options),
      roster_(roster),
      events_(std::move(events)),
      job_("hvdrun-" + RandomHex(8)),
      token_(RandomHex(32)),
      input_(options.exchange_fd ? std::optional(Contents(*options.exchange_fd)) : std::nullopt) {}

absl::Status Fleet::Serve() {
  // A script that names this machine as others would may name others later.
  const auto confines = [&](const std::string& host) {
    return options_.discovery_script.empty() ? IsLocal(host) : IsLoopbackName(host);
  };
  one_machine_ =
      std::ranges::all_of(roster_.workers(),
                          [&](const auto& entry) { return confines(entry.second.host); }) &&
      (!options_.elastic || std::ranges::all_of(options_.hosts, confines, &HostSlots::name));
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
  rendezvous::Policy policy{.elastic = options_.elastic,
                            .min_size = options_.min_size,
                            .reset_limit = options_.reset_limit,
                            .patience = options_.elastic_timeout};
  policy.RemindLikeStallWarnings(options_.environment);
  policy.AllowSilence(Lookup(options_.environment, "HVD_SILENCE_TIMEOUT_SECONDS"));
  const auto on_news = [this](rendezvous::News news) {
    loop_.Post([this, news = std::move(news)] { events_.on_news(news); });
  };
  HVD_ASSIGN_OR_RETURN(server_,
                       RendezvousServer::Start(listen_on, 0, {job_, token_, policy, on_news}));
  return absl::OkStatus();
}

void Fleet::Edit(const std::function<void(rendezvous::Job&, rendezvous::Actions&)>& edit) {
  if (server_ != nullptr) server_->Edit(job_, edit);
}

void Fleet::Update(Clock::time_point now) {
  std::set<std::string> needed;
  std::set<std::string> unstarted;
  for (auto& [id, worker] : roster_.workers()) {
    if (!worker.started && worker.role != Worker::Role::kActive) worker.exited = true;
    if (worker.exited || worker.role == Worker::Role::kDismissed || stopped_) continue;
    needed.insert(worker.host);
    if (!worker.started) unstarted.insert(worker.host);
  }
  for (const std::string& host : unstarted) {
    if (!links_.contains(host)) Connect(host);
  }
  for (auto& [host, link] : links_) {
    if (!needed.contains(host)) link->Stop();
    link->Poll(now);
    if (!link->over()) continue;
    for (const int64_t id : roster_.On(host)) roster_.workers()[id].exited = true;
  }
  std::erase_if(links_, [](const auto& entry) { return entry.second->over(); });
  if (!unstarted.empty() && !stopped_) StartWorkers();
}

void Fleet::StopAll() {
  stopped_ = true;
  for (auto& [host, link] : links_) link->Stop();
}

wire::StatusAnswer Fleet::Describe(const Generation& generation) const {
  const std::string target =
      server_ == nullptr ? "" : Endpoint{addresses_.front(), server_->port()}.ToString();
  return DescribeJob({.target = target, .job = job_, .token = token_}, generation);
}

std::set<std::string> Fleet::Stopping() const {
  std::set<std::string> hosts;
  for (const auto& [host, link] : links_) {
    if (link->stopping()) hosts.insert(host);
  }
  return hosts;
}

bool Fleet::IsLocal(const std::string& host) {
  const auto [entry, is_new] = local_.try_emplace(host, false);
  if (is_new) {
    entry->second = host == Lookup(options_.environment, "SLURMD_NODENAME") || IsThisMachine(host);
  }
  return entry->second;
}

void Fleet::Connect(const std::string& host) {
  const bool local = IsLocal(host);
  if (one_machine_ && !local) {
    wire::Event event;
    event.set_fatal(
        "the job began on loopback alone; have the discovery script list this machine by its name");
    events_.on_event(host, event);
    return;
  }
  Variables variables = options_.environment;
  std::erase_if(variables, [](const auto& entry) { return StaysHere(entry.first); });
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
  setup.set_elastic(options_.elastic);
  if (input_) setup.set_input(*input_);
  links_[host] = std::make_unique<HostLink>(
      loop_, options_, host, local,
      [this, host](const wire::Event& event) { events_.on_event(host, event); });
  links_[host]->Send(order);
}

void Fleet::StartWorkers() {
  // An agent listens on the address by which it reaches the rendezvous. So this machine's must use
  // one that other machines are known to reach.
  bool all_ready = true;
  for (const auto& [host, link] : links_) {
    all_ready = all_ready && (link->route() || link->stopping());
    if (local_route_.empty() && !link->local()) local_route_ = link->route().value_or("");
  }
  if (local_route_.empty() && all_ready) local_route_ = addresses_.front();
  // A static job starts nothing unless it can start everything.
  if (!all_ready && !options_.elastic) return;

  std::map<std::string, int> crowds;  // By machine; this one is "".
  for (const auto& [id, worker] : roster_.workers()) {
    if (worker.active()) ++crowds[IsLocal(worker.host) ? "" : worker.host];
  }
  for (auto& [id, worker] : roster_.workers()) {
    if (worker.started || !worker.active() || !links_.contains(worker.host)) continue;
    HostLink& link = *links_[worker.host];
    const std::string route = link.local() ? local_route_ : link.route().value_or("");
    if (!link.route() || link.stopping() || route.empty()) continue;
    wire::Order order;
    wire::Order::Start& start = *order.mutable_start();
    start.set_worker(id);
    for (const std::string& entry : Assignments(worker.placement)) start.add_environment(entry);
    start.set_rendezvous_address(route);
    start.set_ranks_on_machine(crowds[link.local() ? "" : worker.host]);
    link.Send(order);
    worker.started = true;
  }
}

}  // namespace hvd::launcher
