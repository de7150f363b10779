#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <catch2/catch.hpp>
#include <future>
#include <sstream>
#include <thread>

#include "absl/strings/match.h"
#include "backends/tcp/backend.h"
#include "platform/tcp.h"
#include "tests/backends/conformance.h"
#include "tests/backends/survivors.h"

namespace hvd {
namespace {

using std::chrono::milliseconds;

TransportOptions OptionsOf(const Site& site) {
  return {.host = site.index,
          .host_count = site.count,
          .address = "127.0.0.1",
          .secret = "secret",
          .host_names = {"alpha", "beta"},
          .silence = std::chrono::seconds(60)};
}

// Hosts need not have the same number of threads.
BackendFactory Striped(bool encrypt) {
  return [encrypt](const Site& site) {
    const TcpOptions tcp = {.encrypt = encrypt, .connections = 3, .threads = 1 + site.index % 3};
    return Must(MakeTcpBackend(OptionsOf(site), tcp, site.store));
  };
}

std::unique_ptr<Backend> Plain(const Site& site) {
  return Must(MakeTcpBackend(OptionsOf(site), {}, site.store));
}

void ExpectSumOfTwo(Collectives& collectives) {
  std::vector<float> data(100'000, 1);
  Must(collectives.Allreduce(data.data(), std::ssize(data), DType::kFloat32, ReduceOp::kSum));
  Expect(data == std::vector<float>(data.size(), 2), "the sum");
}

void ExpectError(const absl::Status& status, const std::string& words) {
  Expect(absl::StrContains(status.message(), words), words + ", not " + status.ToString());
}

TEST_CASE("TCP conforms") {
  CheckConformance({.make = Plain, .site_counts = {1, 2, 3, 6}, .large_bytes = 1'200'007});
}

TEST_CASE("TCP conforms without a full mesh") {
  CheckConformance({.make = Plain, .site_counts = {19}, .large_bytes = 200'003});
}

TEST_CASE("TCP conforms on several connections and threads") {
  const bool encrypt = GENERATE(false, true);
  CheckConformance({.make = Striped(encrypt), .site_counts = {2, 3}, .large_bytes = 2'400'007});
}

TEST_CASE("TCP's survivors abort and clean up, whenever a host dies or stops") {
  CheckSurvivors(GENERATE(BackendFactory(Plain), Striped(true)));
}

TEST_CASE("messages of every size arrive in order, though both ends send before they receive") {
  const TcpOptions tcp = GENERATE(TcpOptions{}, TcpOptions{.encrypt = true},
                                  TcpOptions{.connections = 5, .threads = 3});
  CHECK(2 == RunSites(2, Isolation::kThreads, [&](const Site& site) {
          const auto transport = Must(MakeTcpTransport(OptionsOf(site), tcp, site.store));
          const int peer = 1 - site.index;
          Must(transport->Connect({&peer, 1}));
          // The largest overflows the kernel's buffers. The small one after it must wake a reader
          // that has been waiting for much more.
          const std::vector<size_t> sizes = {0,          1, 65'535, 65'536, 131'073,
                                             12'000'001, 3, 0,      40'000};
          const auto message = [&](int from, size_t index) {
            std::vector<std::byte> bytes(sizes[index]);
            for (size_t i = 0; i < bytes.size(); i += 61) {
              bytes[i] = static_cast<std::byte>(i % 251 + index + from + 1);
            }
            return bytes;
          };
          std::vector<std::vector<std::byte>> sent(sizes.size()), received(sizes.size());
          for (size_t i = 0; i < sizes.size(); ++i) {
            Must(transport->Send(peer, sent[i] = message(site.index, i)));
          }
          for (size_t i = 0; i < sizes.size(); ++i) {
            received[i].resize(sizes[i]);
            Must(transport->Receive(peer, received[i]));
            Must(transport->AwaitReceive());
            Expect(received[i] == message(peer, i), "the message");
          }
          Must(transport->AwaitSends());
        }));
}

TEST_CASE("a host with another secret, or that does not encrypt, is refused by name") {
  const auto [secret, ours, theirs] = GENERATE(table<std::string, bool, bool>(
      {{"other", false, false}, {"other", true, true}, {"secret", true, false}}));
  CHECK(2 == RunSites(2, Isolation::kThreads,
                      [&, secret = secret, ours = ours, theirs = theirs](const Site& site) {
                        TransportOptions options = OptionsOf(site);
                        options.silence =
                            milliseconds(100);  // The acceptor can only wait for a better peer.
                        if (site.index == 1) options.secret = secret;
                        const auto backend = Must(MakeTcpBackend(
                            options, {.encrypt = site.index == 0 ? ours : theirs}, site.store));
                        ExpectError(backend->Open(site.MakeGroup("all")).status(),
                                    "to host " + options.host_names[1 - site.index] + " failed");
                      }));
}

// Lets a test act once the acceptor listens, and before the opener has heard where.
class InterceptedStore final : public KeyValueStore {
 public:
  InterceptedStore(KeyValueStore& store, std::function<void(std::string&)> on_get)
      : store_(store), on_get_(std::move(on_get)) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    return store_.Set(key, value);
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    absl::StatusOr<std::string> value = store_.Get(key);
    if (value.ok()) on_get_(*value);
    return value;
  }
  void Cancel() override { store_.Cancel(); }

 private:
  KeyValueStore& store_;
  const std::function<void(std::string&)> on_get_;
};

void AwaitSocket(const Fd& socket, int16_t events) {
  pollfd ready{.fd = socket.get(), .events = events};
  poll(&ready, 1, -1);
}

Fd ConnectToPlan(const std::string& plan) {
  std::string address;
  int port = 0;
  std::istringstream(plan) >> address >> port;
  Fd socket = Must(ConnectTcp(address, port));
  AwaitSocket(socket, POLLOUT);
  return socket;
}

TEST_CASE("strangers on the port learn nothing and stop nobody") {
  const bool encrypt = GENERATE(false, true);
  CHECK(2 == RunSites(2, Isolation::kThreads, [&](const Site& site) {
          std::vector<Fd> strangers;
          InterceptedStore store(site.store, [&](const std::string& plan) {
            if (site.index == 0) return;
            ConnectToPlan(plan);  // Hangs up at once.
            for (int i = 0; i < 120; ++i) {
              const std::string garbage(std::array{0, 3, 64, 5000}[i % 4], static_cast<char>(i));
              strangers.push_back(ConnectToPlan(plan));
              send(strangers.back().get(), garbage.data(), garbage.size(), MSG_NOSIGNAL);
            }
          });
          const auto backend = Must(MakeTcpBackend(OptionsOf(site), {.encrypt = encrypt}, store));
          ExpectSumOfTwo(*Must(backend->Open(site.MakeGroup("all"))));
          for (const Fd& stranger : strangers) {
            AwaitSocket(stranger, POLLIN);
            std::array<char, 100> answer{};
            constexpr int kTlsAlertBytes = 7;
            Expect(recv(stranger.get(), answer.data(), answer.size(), 0) <=
                       (encrypt ? kTlsAlertBytes : 0),
                   "a closed connection");
          }
        }));
}

TEST_CASE("a listener that does not know the secret is refused, and is not sent it") {
  CHECK(1 == RunSites(1, Isolation::kThreads, [](const Site& site) {
          const TcpListener listener = Must(ListenTcp("127.0.0.1"));
          Must(
              site.store.Set("tcp/0/1", "127.0.0.1 " + std::to_string(listener.port) + " 0 1 1\n"));
          const std::jthread echo([&] {
            AwaitSocket(listener.socket, POLLIN);
            const Fd socket = AcceptTcp(listener.socket);
            AwaitSocket(socket, POLLIN);
            std::string heard(100, '\0');
            heard.resize(recv(socket.get(), heard.data(), heard.size(), 0));
            Expect(!absl::StrContains(heard, "secret"), "a proof alone");
            send(socket.get(), heard.data(), heard.size(), MSG_NOSIGNAL);
          });
          const auto transport =
              Must(MakeTcpTransport(OptionsOf({1, 2, site.store, site.directory}), {}, site.store));
          const absl::Status status = transport->Connect(std::array{0});
          Expect(absl::IsPermissionDenied(status), "a refusal, not " + status.ToString());
        }));
}

TEST_CASE("a malformed entry in the store is an error") {
  const int host = GENERATE(0, 1);
  const std::string entry = GENERATE("", "\x01\x02", "127.0.0.1 1 0 1000000 1\n", "a b c\n");
  CHECK(1 == RunSites(1, Isolation::kThreads, [&](const Site& site) {
          Must(site.store.Set(host == 0 ? "tcp/1/0" : "tcp/0/1", entry));
          const auto transport = Must(
              MakeTcpTransport(OptionsOf({host, 2, site.store, site.directory}), {}, site.store));
          ExpectError(transport->Connect(std::array{1 - host}), "malformed");
        }));
}

TEST_CASE("the owner hears of a connection and of its end, and the call waits for an abort") {
  const int survivor = GENERATE(0, 1);
  CHECK(2 == RunSites(2, Isolation::kThreads, [&](const Site& site) {
          std::atomic<int> made = 0;
          std::atomic<bool> broken = false;
          TransportOptions options = OptionsOf(site);
          options.on_peer = [&](const PeerEvent& event) {
            Expect(event.host == 1 - site.index && event.opened_here == (site.index == 1),
                   "the peer and the direction");
            if (event.status.ok()) ++made;
            if (absl::IsUnavailable(event.status)) broken = true;
            broken.notify_all();
          };
          const auto backend =
              Must(MakeTcpBackend(options, {.connections = 2, .threads = 2}, site.store));
          const auto all = Must(backend->Open(site.MakeGroup("all")));
          Expect(made == 1, "one event for both connections");
          if (site.index != survivor) return;
          auto call = std::async(std::launch::async, [&] {
            std::vector<float> data(1 << 20);
            return all->Allreduce(data.data(), std::ssize(data), DType::kFloat32, ReduceOp::kSum);
          });
          broken.wait(false);
          Expect(call.wait_for(milliseconds(50)) == std::future_status::timeout, "a wait");
          backend->Abort();
          Expect(absl::IsAborted(call.get()), "an abort");
        }));
}

TEST_CASE("a peer that is late is no fault, and holds up no other pair") {
  CHECK(3 == RunSites(3, Isolation::kThreads, [](const Site& site) {
          const auto transport = Must(MakeTcpTransport(OptionsOf(site), {}, site.store));
          if (site.index == 0) Must(site.store.Get("1 and 2 are connected"));
          Must(transport->Connect(site.index == 2 ? std::vector{0, 1} : std::vector{2}));
          if (site.index == 1) Must(site.store.Set("1 and 2 are connected", ""));
        }));
}

TEST_CASE("an address that this host does not have is named") {
  CHECK(2 == RunSites(2, Isolation::kThreads, [](const Site& site) {
          TransportOptions options = OptionsOf(site);
          options.address = "192.0.2.1";  // Reserved for examples, and only bound to.
          ExpectError(MakeTcpBackend(options, {}, site.store).status(),
                      "can't listen on 192.0.2.1");
        }));
}

}  // namespace
}  // namespace hvd

#ifdef __SANITIZE_THREAD__
// A ring's result lands on the bytes from which a peer has computed it. TSan can't see that order,
// because it notes send()'s read only after the call, when the answer may already be in.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:hvd::TcpStream::Write\n";
}
#endif
