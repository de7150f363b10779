// Runs on the provider that FI_PROVIDER names, by default `tcp`. test_fabric_extended.py runs the
// cases tagged [.extended], and those tagged [verbs] on Soft-RoCE.
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "backends/fabric/device.h"
#include "backends/fabric/pulse.h"
#include "backends/fabric/tags.h"
#include "backends/fabric/transport.h"
#include "tests/backends/conformance.h"

namespace hvd::fabric {
namespace {

using std::chrono::milliseconds;
using Buffer = std::vector<std::byte>;

// Before Catch2 runs anything. Short queues save memory, and are full more often.
[[maybe_unused]] const int kEnvironmentIsSet = [] {
  setenv("FI_PROVIDER", "tcp", 0);
  PrepareEnvironment();
  for (const char* name : {"FI_OFI_RXM_MSG_RX_SIZE", "FI_OFI_RXM_MSG_TX_SIZE"}) {
    setenv(name, "32", 0);
  }
  std::signal(SIGPIPE, SIG_IGN);
  return 0;
}();

TransportOptions JobOf(const Site& site, milliseconds silence = std::chrono::seconds(30)) {
  return {.host = site.index,
          .host_count = site.count,
          .address = "127.0.0.1",
          .secret = "secret",
          .host_names = {"alpha", "beta", "gamma"},
          .silence = silence};
}

BackendFactory FactoryFor(const Options& options) {
  return [options](const Site& site) { return MakeBackend(JobOf(site), options, site.store); };
}

// One end of two sites' connection.
std::unique_ptr<Transport> ConnectPair(const Site& site, const TransportOptions& job) {
  auto transport = MakeTransport(job, Options::FromEnvironment(), site.store);
  Must(transport->Connect(std::array{1 - site.index}));
  return transport;
}

absl::Status Fetch(Transport& transport, int site, Buffer& buffer) {
  const absl::Status status = transport.Receive(site, buffer);
  return status.ok() ? transport.AwaitReceive() : status;
}

absl::Status Deliver(Transport& transport, int site, const Buffer& buffer) {
  const absl::Status status = transport.Send(site, buffer);
  return status.ok() ? transport.AwaitSends() : status;
}

void ExpectError(const absl::Status& status, const std::string& words) {
  Expect(absl::StrContains(status.message(), words), words + ", not " + status.ToString());
}

pid_t PidOf(const Site& site, int index) {
  if (site.index == index) Must(site.store.Set("pid", std::to_string(getpid())));
  return std::stoi(Must(site.store.Get("pid")));
}

// Sites are processes throughout, as agents are. A process that has used libfabric can't fork.
int RunHosts(int count, const std::function<void(const Site&)>& body) {
  return RunSites(count, Isolation::kProcesses, body);
}

TEST_CASE("libfabric conforms on three sites", "[verbs]") {
  CheckConformance({.make = FactoryFor(Options::FromEnvironment()),
                    .isolation = Isolation::kProcesses,
                    .site_counts = {3},
                    .large_bytes = 1'200'007});
}

TEST_CASE("libfabric conforms", "[.extended]") {
  CheckConformance({.make = FactoryFor(Options::FromEnvironment()),
                    .isolation = Isolation::kProcesses,
                    .site_counts = {1, 2, 5, 8},
                    .large_bytes = 2'400'007});
}

TEST_CASE("libfabric conforms with short messages, short queues and no wait object") {
  Options options = Options::FromEnvironment();
  options.piece_bytes = 20'001;
  options.spare_slots = 1;
  options.use_wait_object = false;
  CheckConformance({.make = FactoryFor(options),
                    .isolation = Isolation::kProcesses,
                    .site_counts = {4},
                    .large_bytes = 300'007});
}

TEST_CASE("a host that does not know the secret is refused over libfabric", "[verbs]") {
  CHECK(2 == RunHosts(2, [](const Site& site) {
          TransportOptions job = JobOf(site, milliseconds(site.index == 0 ? 500 : 30'000));
          job.secret += std::to_string(site.index);
          const auto transport = MakeTransport(job, Options::FromEnvironment(), site.store);
          const absl::Status status = transport->Connect(std::array{1 - site.index});
          // The lower site speaks first, and may get no answer.
          ExpectError(status, site.index == 0 ? "host beta" : "alpha does not know the job's");
        }));
}

TEST_CASE("tags keep jobs, senders, kinds and pieces apart, within the provider's bits") {
  const int bits = GENERATE(48, 64);
  std::set<uint64_t> seen;
  size_t made = 0;
  for (const char* secret : {"one", "two"}) {
    const Tags tags(secret, bits, 1000);
    for (const int sender : {0, 1, 999}) {
      const uint64_t key = tags.KeyOf(7);
      for (const uint64_t tag : {tags.OfBeat(key, sender), tags.OfPiece(key, sender, 1),
                                 tags.OfPiece(key, sender, 1 << 20)}) {
        CHECK(static_cast<int>(std::bit_width(tag)) <= bits);
        CHECK(tags.SenderOf(tag) == sender);
        CHECK(tag != tags.OfPiece(key, sender, 0));
        seen.insert(tag);
        ++made;
      }
    }
  }
  CHECK(seen.size() == made);
}

TEST_CASE("a message of the wrong size is an error") {
  const size_t sent = GENERATE(99, 101);
  CHECK(2 == RunHosts(2, [&](const Site& site) {
          const auto transport = ConnectPair(site, JobOf(site));
          Buffer buffer(site.index == 0 ? sent : 100);
          if (site.index == 0) {
            Deliver(*transport, 1, buffer).IgnoreError();
          } else {
            ExpectError(Fetch(*transport, 0, buffer), "connection to host alpha failed");
          }
          site.Meet("done");
          transport->Abort();
        }));
}

TEST_CASE("a slow peer is waited for, asleep", "[.extended][verbs]") {
  const bool use_wait_object = GENERATE(true, false);
  CHECK(2 == RunHosts(2, [&](const Site& site) {
          Options options = Options::FromEnvironment();
          options.use_wait_object = use_wait_object;
          const auto transport =
              MakeTransport(JobOf(site, milliseconds(1000)), options, site.store);
          Must(transport->Connect(std::array{1 - site.index}));
          const Buffer expected(3 << 20, std::byte{7});
          if (site.index == 1) {
            std::this_thread::sleep_for(std::chrono::seconds(3));
            Buffer buffer(expected.size());
            Must(Fetch(*transport, 0, buffer));
            Expect(buffer == expected, "the message");
            return Must(Deliver(*transport, 0, Buffer(1)));
          }
          const std::clock_t before = std::clock();
          Buffer answer(1);
          Must(Deliver(*transport, 1, expected));
          Must(Fetch(*transport, 1, answer));
          Expect(std::clock() - before < CLOCKS_PER_SEC, "no spinning");
        }));
}

void CheckReportOf(int fault) {
  CHECK(1 == RunHosts(2, [&](const Site& site) {
          const pid_t victim = PidOf(site, 1);
          std::promise<PeerEvent> report;
          TransportOptions job = JobOf(site, milliseconds(1000));
          job.on_peer = [&](const PeerEvent& event) {
            if (!event.status.ok()) report.set_value(event);
          };
          const auto transport = ConnectPair(site, job);
          site.Meet("connected");
          if (site.index == 1) pause();
          kill(victim, fault);
          const std::jthread agent([&] {
            Expect(report.get_future().get().host == 1, "the peer's number");
            transport->Abort();
          });
          Buffer buffer(100);
          Expect(absl::IsAborted(Fetch(*transport, 1, buffer)), "an abort");
          kill(victim, SIGKILL);
        }));
}

TEST_CASE("a dead peer is reported, and the call ends with the abort", "[verbs]") {
  CheckReportOf(SIGKILL);
}

TEST_CASE("a stopped peer is reported, and the call ends with the abort", "[.extended][verbs]") {
  CheckReportOf(SIGSTOP);
}

// Windows come and go like this, and a provider's cache of registrations must notice.
TEST_CASE("new shared memory at an old address is not mistaken for the old", "[verbs]") {
  CHECK(2 == RunHosts(2, [](const Site& site) {
          constexpr size_t kBytes = 1 << 20;
          const auto transport = ConnectPair(site, JobOf(site));
          void* address = nullptr;
          for (const std::byte mark : {std::byte{1}, std::byte{2}, std::byte{3}}) {
            const int file = memfd_create("window", 0);
            Expect(ftruncate(file, kBytes) == 0, "memory");
            address = mmap(address, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
            const std::span window(static_cast<std::byte*>(address), kBytes);
            if (site.index == 0) {
              std::ranges::fill(window, mark);
              Must(transport->Send(1, window));
              Must(transport->AwaitSends());
            } else {
              Must(transport->Receive(0, window));
              Must(transport->AwaitReceive());
              Expect(std::ranges::count(window, mark) == kBytes, "the new bytes");
            }
            munmap(address, kBytes);
            close(file);
          }
        }));
}

TEST_CASE("no memory is touched after a failure", "[verbs]") {
  CHECK(2 == RunHosts(2, [](const Site& site) {
          const auto transport = ConnectPair(site, JobOf(site));
          std::array<Buffer, 2> buffers = {Buffer(100), Buffer(1 << 20)};
          if (site.index == 0) {
            for (Buffer& buffer : buffers) Must(transport->Receive(1, buffer));
            site.Meet("posted");
            transport->Abort();
            Expect(absl::IsAborted(transport->AwaitReceive()), "an abort");
            site.Meet("failed");
          } else {
            site.Meet("posted");
            site.Meet("failed");
            for (Buffer& buffer : buffers) {
              std::ranges::fill(buffer, std::byte{1});
              transport->Send(0, buffer).IgnoreError();
            }
            std::this_thread::sleep_for(milliseconds(300));
            transport->Abort();
            transport->AwaitSends().IgnoreError();
          }
          site.Meet("sent");
          if (site.index == 1) return;
          for (const Buffer& buffer : buffers) Expect(buffer == Buffer(buffer.size()), "zeros");
        }));
}

TEST_CASE("connections that break under the provider give an error or the right bytes") {
  CHECK(2 == RunHosts(2, [](const Site& site) {
          const auto transport = ConnectPair(site, JobOf(site, milliseconds(200)));
          const int peer = 1 - site.index;
          absl::Status status;
          for (int round = 0; round < 40 && status.ok(); ++round) {
            const Buffer expected(round % 2 ? 3 << 20 : 100, static_cast<std::byte>(round));
            Buffer buffer(expected.size());
            status.Update(transport->Receive(peer, buffer));
            status.Update(transport->Send(peer, expected));
            for (int fd = 3; fd < 256 && site.index == 0 && round % 8 == 7; ++fd) {
              sockaddr_in address{};
              socklen_t size = sizeof(address);
              const bool connected =
                  getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0;
              if (connected && address.sin_family == AF_INET) shutdown(fd, SHUT_RDWR);
            }
            status.Update(transport->AwaitReceive());
            status.Update(transport->AwaitSends());
            Expect(!status.ok() || buffer == expected, "the right bytes");
          }
          if (!status.ok()) ExpectError(status, "The connection to host");
        }));
}

TEST_CASE("beats do not hide a lost message") {
  Pulse pulse;
  const auto periods_until_error = [&](bool overdue) {
    int periods = 0;
    for (; periods < 1000 && pulse.OnPeriod(true, overdue, true).ok(); ++periods) pulse.OnBeat({});
    return periods;
  };
  CHECK(periods_until_error(false) == 1000);
  CHECK(periods_until_error(true) < 1000);
}

TEST_CASE("survivors close libfabric, whenever a host dies or stops", "[verbs]") {
  const auto [count, fault, delay_us] = GENERATE(table<int64_t, int, int>(
      {{256, SIGKILL, 1'700}, {4 << 20, SIGKILL, 11'000}, {4 << 20, SIGSTOP, 37'000}}));
  CAPTURE(count, fault, delay_us);
  const auto body = [count = count, fault = fault, delay_us = delay_us](const Site& site) {
    const pid_t victim = PidOf(site, 2);
    const auto descriptors = [] {
      return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    };
    // The library keeps some descriptors from its first use on.
    Must(MakeTransport(JobOf(site), Options::FromEnvironment(), site.store)->Connect({}));
    const auto before = descriptors();
    {
      const auto backend = FactoryFor(Options::FromEnvironment())(site);
      const auto all = Must(backend->Open(site.MakeGroup("all")));
      std::vector<float> data(count);
      site.Meet("opened");
      const std::jthread agent([&] {
        if (site.index == 2) pause();
        usleep(delay_us);
        if (site.index == 0) kill(victim, fault);
        usleep(30'000);
        backend->Abort();
      });
      while (all->Allreduce(data.data(), count, DType::kFloat32, ReduceOp::kSum).ok()) {
      }
      if (site.index == 2) pause();
    }
    if (site.index == 0) kill(victim, SIGKILL);
    Expect(descriptors() == before, "no descriptor left open");
  };
  CHECK(2 == RunHosts(3, body));
}

TEST_CASE("hosts that disagree are named, with what they use") {
  CHECK(2 == RunHosts(2, [](const Site& site) {
          setenv("FI_PROVIDER", site.index == 0 ? "tcp" : "udp", 1);
          const absl::Status status =
              MakeTransport(JobOf(site), Options::FromEnvironment(), site.store)
                  ->Connect(std::array{1 - site.index});
          ExpectError(status, site.index == 0 ? "beta failed: it uses the provider udp"
                                              : "alpha failed: it uses the provider tcp");
        }));
}

TEST_CASE("loading libfabric leaves signals as they were") {
  CHECK(1 == RunHosts(1, [](const Site&) {
          std::signal(SIGTERM, SIG_IGN);
          Must(ChooseDevice(Options::FromEnvironment(), "127.0.0.1").status());
          Expect(std::signal(SIGTERM, SIG_IGN) == SIG_IGN, "SIGTERM still ignored");
        }));
}

}  // namespace
}  // namespace hvd::fabric
