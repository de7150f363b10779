// The rendezvous of one job, for the rank or the Python driver that starts it. It takes its job
// from the variables that ranks have, prints its port, and serves until its standard input ends.
//
// A driver may write lines there: "add ID...", "end ID CAUSE", "fail ID CAUSE" and "finish". It
// gets "done" for each, and for an elastic job "lost ID" and "abandoned CAUSE" at any time.
#include <climits>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <thread>

#include "daemon/node/services.h"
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

}  // namespace

absl::Status PrintJobCredentials() {
  HVD_ASSIGN_OR_RETURN(const std::string pem, JobCredentials(Setting("HVD_JOB_TOKEN")));
  Tell(pem);
  return absl::OkStatus();
}

absl::Status ServeJob() {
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
      const auto server,
      RendezvousServer::Start(Setting("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1"), port, job));
  Tell(std::to_string(server->port()));
  for (std::string line; std::getline(std::cin, line);) {
    server->Edit(job.id, [&](auto& state, auto& out) { Obey(line, state, out); });
    Tell("done");
  }
  // The rank that started this process may have finished before the others.
  while (server->InUse()) std::this_thread::sleep_for(kQuietPoll);
  return absl::OkStatus();
}

}  // namespace hvd
