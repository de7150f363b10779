// What a driver tells the launcher's policy, and what the policy has the driver do.
#ifndef HVD_LAUNCHER_JOB_POLICY_MESSAGES_H_
#define HVD_LAUNCHER_JOB_POLICY_MESSAGES_H_

#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/job/roster.h"
#include "rendezvous/job.h"

namespace hvd::launcher {
namespace event {

struct Discovered {  // A run of the discovery script has ended.
  absl::StatusOr<HostList> hosts;
};
struct Offered {  // A scheduler has found these slots. Their workers get the next ids, in order.
  std::vector<Slot> slots;
};
struct HostReady {  // The answer to OpenHost: workers can start there.
  std::string host;
};
struct HostPreempted {
  std::string host;
};
// In both of these, the cause's suspect is the host.
struct HostLost {  // The host is stopping by itself. HostClosed will follow.
  Failure cause;
};
struct AgentLost {  // The host's workers run on, with no agent.
  Failure cause;
};
struct HostClosed {  // Nothing of the job's is left on the host.
  std::string host;
};
struct Exited {
  int64_t worker = 0;
  int wait_status = 0;  // Or Failure::kUnknownStatus.
  std::vector<std::string> last_lines;
};
struct Withdrew {  // The worker has left without a result, which ends no elastic job.
  int64_t worker = 0;
};
struct HoldsState {  // The worker runs an elastic function, and has the job's state.
  int64_t worker = 0;
};
struct StandsBy {  // A spare has loaded.
  int64_t worker = 0;
};
struct Raised {  // An exception has ended the worker's elastic function.
  int64_t worker = 0;
  std::string identity;  // Equal for exceptions of one type from one place.
};
struct Slow {  // The worker, or its host's link, has long held the others up, and is to go.
  int64_t worker = 0;
  bool whole_host = false;
  int ranks_needed = 0;  // By the program's process sets.
};
struct Signalled {
  int number = 0;
};
struct OutputClosed {};  // Nobody reads the job's output any more.
struct DriverFailed {
  std::string why;
};

}  // namespace event

using Event =
    std::variant<event::Discovered, event::Offered, event::HostReady, event::HostPreempted,
                 event::HostLost, event::AgentLost, event::HostClosed, event::Exited,
                 event::Withdrew, event::HoldsState, event::StandsBy, event::Raised, event::Slow,
                 event::Signalled, event::OutputClosed, event::DriverFailed, rendezvous::News>;

namespace action {

struct Serve {};  // Start the rendezvous. The first workers are on the roster.
struct OpenHost {
  std::string host;
};
struct CloseHost {  // End all of the job's processes there, and answer with HostClosed.
  std::string host;
};
struct StartWorkers {  // The roster has their slots and variables.
  WorkerIds workers;
};
struct SeatSpares {  // They are running already, and now have their slots and variables.
  WorkerIds workers;
};
struct StopWorkers {
  WorkerIds workers;
};
struct Want {  // How many more slots the job would take now, if its slots are offered.
  int count = 0;
};
struct Say {
  std::string message;
  bool verbose_only = false;
};

// Changes of the membership. rendezvous/membership.h explains them.
struct Add {
  WorkerIds workers;
  bool awaited = false;
};
struct BecomeElastic {};
struct Retire {
  WorkerIds workers;
};
struct Reinstate {
  int64_t worker = 0;
};
struct End {
  WorkerIds workers;
  Failure cause;
  bool failed = false;
};
struct Abandon {
  Failure cause;
  bool retires = false;  // Workers that call init() again exit with 0, instead of getting an error.
};
using Edit = std::variant<Add, BecomeElastic, Retire, Reinstate, End, Abandon>;

}  // namespace action

using Action =
    std::variant<action::Serve, action::OpenHost, action::CloseHost, action::StartWorkers,
                 action::SeatSpares, action::StopWorkers, action::Want, action::Say, action::Edit>;

inline void Apply(const action::Edit& edit, rendezvous::Job& job, rendezvous::Actions& out) {
  std::visit(rendezvous::Cases{
                 [&](const action::Add& it) { job.Find("").Add(it.workers, it.awaited); },
                 [&](const action::BecomeElastic&) { job.Find("").BecomeElastic(); },
                 [&](const action::Retire& it) { job.Find("").Retire(it.workers, out); },
                 [&](const action::Reinstate& it) { job.Find("").Reinstate(it.worker, out); },
                 [&](const action::End& it) { job.End(it.workers, it.cause, it.failed, out); },
                 [&](const action::Abandon& it) {
                   using enum absl::StatusCode;
                   job.Find("").Abandon(it.cause, out, it.retires ? kNotFound : kAborted);
                 }},
             edit);
}

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_JOB_POLICY_MESSAGES_H_
