#include "tests/in_process/job.h"

#include <sys/socket.h>

#include <numeric>

#include "client/bootstrap/launch_info.h"
#include "daemon/agent.h"
#include "platform/crypto.h"
#include "platform/local_socket.h"
#include "tests/backends/sites.h"

namespace hvd {
namespace {

// A process has these to itself. Here each thread that calls hvd_init() has.
thread_local Hello own_hello;
thread_local int last_connected_socket = -1;

std::string HostName(int host) { return "host" + std::to_string(host); }

Hello HelloOf(const test::Job& job, int rank) {
  const test::Layout& layout = job.layout();
  Hello hello;
  hello.job = job.name();
  hello.token = "token";
  hello.host = HostName(rank / layout.ranks_per_host);
  if (layout.hosts > 1) hello.rendezvous_host = "127.0.0.1";
  hello.worker = rank;
  hello.size = layout.size();
  hello.cpus.resize(layout.spare_processors ? 2 * layout.size() : 1);
  std::iota(hello.cpus.begin(), hello.cpus.end(), 0);
  // Tiny windows make small tensors take many steps, and reuse every slot. The time limit allows
  // for a sanitizer on a busy machine.
  auto settings = layout.settings;
  settings.insert({{"HVD_SLICE_BYTES", "512"},
                   {"HVD_CHUNK_BYTES", "2048"},
                   {"HVD_GPU_CHUNK_BYTES", "4096"},
                   {"HVD_TREE_THRESHOLD_BYTES", "1024"},
                   {"HVD_SILENCE_TIMEOUT_SECONDS", "120"}});
  for (const auto& [name, value] : settings) hello.variables.push_back({name, value});
  return hello;
}

}  // namespace

absl::StatusOr<Hello> HelloFromEnvironment(std::optional<std::span<const int32_t>> /*subset*/,
                                           const std::function<bool()>& /*interrupted*/) {
  return own_hello;
}

extern "C" int __real_connect(int socket, const sockaddr* address, socklen_t length);
extern "C" int __wrap_connect(int socket, const sockaddr* address, socklen_t length) {
  last_connected_socket = socket;
  return __real_connect(socket, address, length);
}

namespace test {

void Rank::Init() {
  own_hello = HelloOf(job_, number_);
  const hvd_status status = hvd_init(nullptr, &session_);
  Expect(status == HVD_OK, std::string("a session, not: ") + hvd_last_error());
  socket_ = last_connected_socket;
}

void Rank::Rejoin() {
  hvd_session_free(session_);
  Init();
}

void Rank::HangUp() const { shutdown(socket_, SHUT_RDWR); }

Job::Job(Layout layout) : layout_(std::move(layout)), name_("in-process." + RandomHex(8)) {
  for (int host = 0; host < layout_.hosts; ++host) {
    int pipe_ends[2];
    Expect(pipe(pipe_ends) == 0, "a pipe");
    const auto serve = [](Fd listener, Fd lifeline) {
      Agent(std::move(listener), std::move(lifeline)).Run();
    };
    Fd listener = Must(ListenLocal(AgentSocketName(name_, HostName(host))));
    agents_.push_back(
        {std::jthread(serve, std::move(listener), Fd(pipe_ends[0])), Fd(pipe_ends[1])});
  }
}

int Job::Run(const std::function<void(Rank&)>& body) const {
  std::atomic<int> finished = 0;
  std::vector<std::jthread> threads;
  for (int number = 0; number < layout_.size(); ++number) {
    threads.emplace_back([&, number] {
      Rank rank(*this, number);
      body(rank);
      finished.fetch_add(1, std::memory_order_relaxed);
    });
  }
  threads.clear();
  return finished;
}

}  // namespace test
}  // namespace hvd
