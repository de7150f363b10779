// Replaces, at link time, the parts that can't run here. Debian's gRPC and Gloo are not built for
// the sanitizers, and the rest starts processes or changes the whole process.
#include <map>
#include <mutex>

#include "backends/algorithms/backend.h"
#include "backends/fabric/transport.h"
#include "backends/gloo/backend.h"
#include "backends/oneccl/backend.h"
#include "backends/tcp/backend.h"
#include "client/bootstrap/agent_program.h"
#include "client/bootstrap/node_link.h"
#include "daemon/exchange/library_environment.h"
#include "daemon/exchange/network_report.h"
#include "daemon/node/job_monitor.h"
#include "platform/crypto.h"
#include "rendezvous/link.h"
#include "rendezvous/membership.h"
#include "tests/backends/algorithms/memory_transport.h"
#include "window/device/loader.h"

extern "C" hvd::GpuDriver* hvd_make_gpu_driver();  // From tests/fakes.

namespace hvd {
namespace rendezvous {
namespace {

// The real membership, called directly rather than through gRPC.
class DirectLink final : public Link {
 public:
  struct Service {
    std::mutex mutex;
    Membership membership{Policy{}, RandomHex(16)};
    std::map<AgentId, LinkEvents> agents;
    AgentId next_id = 0;
  };

  DirectLink(Service& service, const RendezvousOptions& options, LinkEvents events)
      : service_(service) {
    const std::lock_guard lock(service_.mutex);
    id_ = service_.next_id++;
    service_.agents[id_] = std::move(events);
    service_.membership.Connect(
        id_, {.name = options.host, .address = options.address, .port = options.port},
        Clock::now());
  }
  ~DirectLink() override {
    const std::lock_guard lock(service_.mutex);
    service_.agents.erase(id_);
  }

  void Send(Request request) override {
    const std::lock_guard lock(service_.mutex);
    Actions actions;
    service_.membership.Handle(id_, request, Clock::now(), actions);
    for (auto& [agent, notice] : actions.letters) {
      if (service_.agents.contains(agent)) service_.agents[agent].on_notice(std::move(notice));
    }
  }

 private:
  Service& service_;
  AgentId id_ = 0;
};

}  // namespace

std::unique_ptr<Link> OpenGrpcLink(const RendezvousOptions& options, LinkEvents events) {
  static std::mutex mutex;
  static std::map<std::string, DirectLink::Service> service_of_job;
  const std::lock_guard lock(mutex);
  return std::make_unique<DirectLink>(service_of_job[options.job], options, std::move(events));
}

}  // namespace rendezvous

// The real rings and trees, on a network in memory.
absl::StatusOr<std::unique_ptr<Backend>> MakeGlooBackend(const TransportOptions& options,
                                                         KeyValueStore& store) {
  static MemoryNetworks networks;
  return MakeBackend(networks.Join({options.host, options.host_count, store, options.secret}),
                     {.tree_threshold_bytes = options.tree_threshold_bytes});
}

absl::StatusOr<std::unique_ptr<Backend>> MakeTcpBackend(const TransportOptions& options,
                                                        const TcpOptions&, KeyValueStore& store) {
  return MakeGlooBackend(options, store);
}

fabric::Options fabric::Options::FromEnvironment() { return {}; }
std::unique_ptr<Backend> fabric::MakeBackend(const TransportOptions& options, const Options&,
                                             KeyValueStore& store) {
  return MakeGlooBackend(options, store).value();
}

Variables WithLinkSpeed(Variables variables, const std::string&) { return variables; }
void WarnOfIdleRdma(const Generation&, int, const Settings&, const Log&) {}

// Like the real monitor, this one reads the ranks' shared counters while they change.
std::unique_ptr<JobMonitor> JobMonitor::Open(EventLoop&, const RendezvousOptions&,
                                             std::function<GenerationSnapshot()> snapshot) {
  struct Sampler final : JobMonitor {
    void Follow(const Generation&, RendezvousClient&) override {}
    void Tick() override { take(); }
    std::function<GenerationSnapshot()> take;
  };
  auto sampler = std::make_unique<Sampler>();
  sampler->take = std::move(snapshot);
  return sampler;
}

absl::StatusOr<std::unique_ptr<GpuDriver>> LoadGpuDriver() {
  return std::unique_ptr<GpuDriver>(hvd_make_gpu_driver());
}
std::string GpuLibraryPath() { return ""; }
std::string NcclLibraryPath() { return ""; }

// setenv() is safe only in a process with one thread.
void AdoptEnvironment(const Hello&, const std::string&) {}

namespace {
absl::Status NoProcesses() { return absl::UnimplementedError("this test starts no process"); }
}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeOneCclBackend(const OneCclOptions&, KeyValueStore&) {
  return NoProcesses();
}
absl::Status StartAgent(const Fd&) { return NoProcesses(); }
absl::Status AskNodeForAgent(const Hello&, const Fd&) { return NoProcesses(); }
absl::StatusOr<std::string> AskAgentProgram(const char*) { return NoProcesses(); }

}  // namespace hvd
