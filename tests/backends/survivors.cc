#include "tests/backends/survivors.h"

#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>
#include <thread>

namespace hvd {

void CheckSurvivors(const BackendFactory& make) {
  const int64_t count = GENERATE(256, 4 << 20);
  const int fault = GENERATE(SIGKILL, SIGSTOP);
  const int delay_us = GENERATE(0, 1'700, 11'000, 37'000);
  CAPTURE(count, fault, delay_us);
  CHECK(2 == RunSites(3, Isolation::kProcesses, [&](const Site& site) {
          const auto descriptors = [] {
            return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
          };
          const auto before = descriptors();
          if (site.index == 2) Must(site.store.Set("pid", std::to_string(getpid())));
          const pid_t victim = std::stoi(Must(site.store.Get("pid")));
          {
            const auto backend = make(site);
            const auto all = Must(backend->Open(site.MakeGroup("all")));
            site.Meet("opened");
            const std::jthread agent([&] {
              if (site.index == 2) pause();
              usleep(delay_us);
              if (site.index == 0) kill(victim, fault);
              usleep(30'000);
              backend->Abort();
            });
            for (bool ok = true; ok;) {
              std::vector<float> data(count);  // Freed at once, so that ASan sees any later use.
              ok = all->Allreduce(data.data(), count, DType::kFloat32, ReduceOp::kSum).ok();
            }
          }
          if (site.index == 0 && fault == SIGSTOP) kill(victim, SIGKILL);
          Expect(descriptors() == before, "no descriptor left open");
        }));
}

}  // namespace hvd
