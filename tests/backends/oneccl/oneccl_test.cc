#include <catch2/catch.hpp>
#include <cstdlib>

#include "absl/strings/match.h"
#include "backends/oneccl/backend.h"
#include "tests/backends/conformance.h"

namespace hvd {
namespace {

OneCclOptions Options() {
  const char* root = std::getenv("CCL_ROOT");
  return {.worker = "backends/oneccl/hvd-oneccl", .root = root ? root : "", .address = "127.0.0.1"};
}

std::unique_ptr<Backend> Make(const Site& site) {
  return Must(MakeOneCclBackend(Options(), site.store));
}

TEST_CASE("oneCCL conforms") {
  CheckConformance({.make = Make, .site_counts = {1, 2, 3, 4, 7}, .large_bytes = 1'200'007});
}

TEST_CASE("sites may set one key at once, as oneCCL does when it closes a group") {
  CHECK(4 == RunSites(4, Isolation::kThreads, [](const Site& site) {
          site.Meet("started");
          for (int round = 0; round < 500; ++round) {
            Must(site.store.Set("key", "value"));
            Expect(Must(site.store.Get("key")) == "value", "the whole value");
          }
        }));
}

TEST_CASE("what oneCCL lacks is named") {
  CHECK(1 == RunSites(1, Isolation::kThreads, [](const Site& site) {
          const auto expect = [&](std::string OneCclOptions::*field, const char* value,
                                  const std::string& message) {
            OneCclOptions options = Options();
            options.*field = value;
            const absl::Status status = MakeOneCclBackend(options, site.store).status();
            Expect(absl::StrContains(status.message(), message), message);
          };
          expect(&OneCclOptions::worker, "absent", "built without oneCCL");
          expect(&OneCclOptions::root, "absent", "absent, which has no lib/libccl.so.1");
          expect(&OneCclOptions::root, "", "pip install");
          expect(&OneCclOptions::address, "192.0.2.1", "no network interface has the address");
        }));
}

TEST_CASE("a worker that ends is an error") {
  CHECK(2 == RunSites(2, Isolation::kThreads, [](const Site& site) {
          OneCclOptions options = Options();
          options.worker = "/bin/false";
          const auto backend = Must(MakeOneCclBackend(options, site.store));
          Expect(absl::StrContains(backend->Open(site.MakeGroup("all")).status().message(),
                                   "hvd-oneccl has ended"),
                 "an error");
        }));
}

}  // namespace
}  // namespace hvd
