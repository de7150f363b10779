// The rendezvous of one job, for the ranks or the Python driver that start it. It takes its job
// from the variables that ranks have, and prints its port.
//
// For a driver it serves until its standard input ends. The driver may write lines there: "add
// ID...", "end ID CAUSE", "fail ID CAUSE" and "finish". It gets "done" for each, and for an elastic
// job "lost ID" and "abandoned CAUSE" at any time.
//
// For ranks, standard input is a listening socket, at which those of this machine call.
#include <climits>
#include <cstdio>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>

#include "daemon/node/services.h"
#include "platform/local_socket.h"
#include "platform/process.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "rendezvous/job_credentials.h"
#include "rendezvous/server.h"

namespace hvd {
namespace {

constexpr auto kQuietPoll = std::chrono::milliseconds(50);

void Obey(const std::string& line, rendezvous::Job& job, rendezvous::Actions& out) {
  std::istringstream words(line);
  std::string verb;
  words >> verb;
  std::vector<int64_t> ids;
  for (int64_t id = 0; words >> id;) ids.push_back(id);
  words.clear();
  std::string cause;
  std::getline(words, cause);
  if (verb == "add") job.Find("").Add(ids);
  if (verb == "end" || verb == "fail") job.End(ids, {.details = cause}, verb == "fail", out);
  if (verb == "finish") {
    job.Find("").Abandon({.details = "the job is over"}, out, absl::StatusCode::kNotFound);
  }
}

void Tell(const std::string& line) {
  std::fputs((line + "\n").c_str(), stdout);
  std::fflush(stdout);
}

void Relay(const rendezvous::News& news) {
  if (const auto* lost = std::get_if<rendezvous::WorkerLost>(&news)) {
    Tell("lost " + std::to_string(lost->worker));
  } else if (const auto* abandoned = std::get_if<rendezvous::Abandoned>(&news)) {
    Tell("abandoned " + Describe(abandoned->cause));
  }
}

absl::StatusOr<std::unique_ptr<RendezvousServer>> StartServer() {
  setsid();
  closefrom(STDERR_FILENO + 1);
  ServedJob job{.id = Setting("HVD_JOB_ID"), .token = Setting("HVD_JOB_TOKEN")};
  if (job.token.empty()) return absl::InvalidArgumentError("HVD_JOB_TOKEN is not set");
  job.policy.AllowSilence(Setting("HVD_SILENCE_TIMEOUT_SECONDS"));
  if (const auto fewest = NumberSetting("HVD_MIN_SIZE", 1, INT_MAX); fewest.ok()) {
    job.policy.elastic = true;
    job.policy.min_size = *fewest;
    job.policy.patience =
        std::chrono::seconds(NumberSetting("HOROVOD_ELASTIC_TIMEOUT", 1, INT_MAX).value_or(600));
    if (const auto limit = NumberSetting("HVD_RESET_LIMIT", 0, INT_MAX); limit.ok()) {
      job.policy.reset_limit = *limit;
    }
    job.on_news = Relay;
  }
  HVD_ASSIGN_OR_RETURN(const int port, NumberSetting("HOROVOD_GLOO_RENDEZVOUS_PORT", 0, 65535));
  HVD_ASSIGN_OR_RETURN(
      auto server,
      RendezvousServer::Start(Setting("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1"), port, job));
  Tell(std::to_string(server->port()));
  return server;
}

}  // namespace

absl::Status PrintJobCredentials() {
  HVD_ASSIGN_OR_RETURN(const std::string pem, JobCredentials(Setting("HVD_JOB_TOKEN")));
  Tell(pem);
  return absl::OkStatus();
}

absl::Status ServeDriver() {
  HVD_ASSIGN_OR_RETURN(const auto server, StartServer());
  const std::string job = Setting("HVD_JOB_ID");
  for (std::string line; std::getline(std::cin, line);) {
    server->Edit(job, [&](auto& state, auto& out) { Obey(line, state, out); });
    Tell("done");
  }
  while (server->InUse()) std::this_thread::sleep_for(kQuietPoll);
  return absl::OkStatus();
}

absl::Status ServeRanks() {
  // Closed after the port, which is therefore free for the next rank that can bind this socket.
  const Fd office(STDIN_FILENO);
  HVD_ASSIGN_OR_RETURN(const auto server, StartServer());
  std::map<pid_t, WatchedProcess> callers;
  do {
    if (WaitReadable(office, kQuietPoll.count())) {
      const Fd caller(accept(office.get(), nullptr, nullptr));
      if (const pid_t pid = TrustedPeer(caller).value_or(0); pid != 0)
        callers.try_emplace(pid, pid);
      SendPacket(caller, "served").IgnoreError();
    }
    while (!callers.empty() && callers.begin()->second.state() == WatchedProcess::State::kEnded) {
      callers.erase(callers.begin());
    }
  } while (!callers.empty() || server->InUse());
  return absl::OkStatus();
}

}  // namespace hvd
