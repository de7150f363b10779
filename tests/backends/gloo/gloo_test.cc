#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <malloc.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "backends/gloo/backend.h"
#include "tests/backends/conformance.h"
#include "tests/backends/survivors.h"

namespace hvd {
namespace {

TransportOptions OptionsOf(const Site& site) {
  return {.host = site.index, .host_count = site.count, .address = "127.0.0.1", .secret = "secret"};
}

std::unique_ptr<Backend> Make(const Site& site) {
  return Must(MakeGlooBackend(OptionsOf(site), site.store));
}

absl::Status Sum(Collectives& collectives, int64_t count) {
  std::vector<float> data(count);
  return collectives.Allreduce(data.data(), count, DType::kFloat32, ReduceOp::kSum);
}

TEST_CASE("the classes from which hvd derives are as large as the library makes them") {
  namespace tcp = gloo::transport::tcp;
  const auto context = tcp::CreateDevice("127.0.0.1")->createContext(0, 2);
  const auto fits = [](void* object, size_t size) {
    // The allocator rounds up, and does not split off a remainder of under 32 bytes.
    return size <= malloc_usable_size(object) && malloc_usable_size(object) < size + 32;
  };
  CHECK(fits(context.get(), sizeof(tcp::Context)));
  CHECK(fits(context->createPair(1).get(), sizeof(tcp::Pair)));
}

TEST_CASE("Gloo conforms") { CheckConformance({.make = Make, .large_bytes = 1'200'007}); }

TEST_CASE("Gloo conforms without a full mesh") {
  CheckConformance({.make = Make, .site_counts = {19}, .large_bytes = 200'003});
}

TEST_CASE("a host that does not know the secret is refused") {
  CHECK(2 == RunSites(2, Isolation::kThreads, [](const Site& site) {
          TransportOptions options = OptionsOf(site);
          options.secret += std::to_string(site.index);
          options.host_names = {"alpha", "beta"};
          const auto backend = Must(MakeGlooBackend(options, site.store));
          const absl::Status status = backend->Open(site.MakeGroup("all")).status();
          // The slower site may see only that the other has hung up.
          Expect(!status.ok() &&
                     absl::StrContains(status.message(), options.host_names[1 - site.index]),
                 "a refusal that names the host, not " + status.ToString());
        }));
}

TEST_CASE("an address that is not this host's is named") {
  CHECK(2 == RunSites(2, Isolation::kThreads, [](const Site& site) {
          TransportOptions options = OptionsOf(site);
          options.address = "192.0.2.1";  // Reserved for examples, and only bound to.
          Expect(absl::StrContains(MakeGlooBackend(options, site.store).status().message(),
                                   "can't listen on 192.0.2.1"),
                 "an error");
        }));
}

TEST_CASE("a small job needs the store only for its first group") {
  CHECK(6 == RunSites(6, Isolation::kThreads, [](const Site& site) {
          const auto backend = Make(site);
          Must(backend->Open(site.MakeGroup("all")));
          site.store.Cancel();
          const auto with_me = [&](int other) { return other % 3 == site.index % 3; };
          Must(Sum(*Must(backend->Open(site.MakeGroup("pair", with_me))), 10));
        }));
}

TEST_CASE("an abort ends a connect to a stopped host, which gets an error when it goes on") {
  // Which end of a pair dials depends on their addresses.
  const bool ascending = GENERATE(false, true);
  CHECK(2 == RunSites(2, Isolation::kProcesses, [&](const Site& site) {
          TransportOptions options = OptionsOf(site);
          options.address = (site.index == 0) == ascending ? "127.0.0.1" : "127.0.0.2";
          const auto backend = Must(MakeGlooBackend(options, site.store));
          if (site.index == 1) {
            Must(site.store.Set("pid", std::to_string(getpid())));
            // If this site is the pair's listener, it finds a connection that its peer has reset.
            Expect(absl::IsUnavailable(backend->Open(site.MakeGroup("all")).status()), "an error");
            return;
          }
          const pid_t peer = std::stoi(Must(site.store.Get("pid")));
          Must(site.store.Get("gloo/1/0"));
          kill(peer, SIGSTOP);
          const std::jthread aborter([&] {
            usleep(100'000);
            backend->Abort();
          });
          Expect(absl::IsAborted(backend->Open(site.MakeGroup("all")).status()), "an abort");
          kill(peer, SIGCONT);
        }));
}

TEST_CASE("survivors abort and clean up, whenever a host dies or stops") { CheckSurvivors(Make); }

}  // namespace
}  // namespace hvd
