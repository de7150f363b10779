// The NCCL communicator over the fake NCCL. Each site is a thread with a GPU of its own.
#include <atomic>
#include <catch2/catch.hpp>
#include <cmath>
#include <map>
#include <numeric>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/backends/cuda/fake_driver.h"

namespace hvd {
namespace {

// A release whose jobs are thread-local, on which the fake crashes at a call from the wrong thread.
std::string Settings(const std::string& hosts, const std::string& more = "") {
  return absl::StrCat("nccl-version=22605,nccl-hosts=", hosts, ",", more);
}

struct Member {
  absl::StatusOr<std::unique_ptr<Communicator>> Connect(const std::string& name = "all") {
    CommunicatorOptions options{.library = kFakeNvidia,
                                .group = site.MakeGroup(name),
                                .cancelled = [this] { return cancelled.load(); }};
    for (const char host : hosts) options.hosts.push_back(host);
    return driver->Connect(*gpu, options, site.store);
  }
  Bytes Allreduce(Communicator& communicator, const Bytes& input, DType dtype, ReduceOp op) const {
    const OnGpu data(*gpu, input);
    Must(communicator.Allreduce(data.data(), std::ssize(input) / SizeOf(dtype), dtype, op));
    return data.Read();
  }
  double Sum(Communicator& communicator) const {
    constexpr DType kType = DType::kInt32;
    return Get(kType, Allreduce(communicator, Encode(kType, {1}), kType, ReduceOp::kSum), 0);
  }

  const FakeDriver& driver;
  const Site& site;
  const std::string hosts;
  const std::unique_ptr<Gpu> gpu = Must(driver->OpenOrdinal(site.index));
  std::atomic<bool> cancelled = false;
};

// `hosts` has one digit for each site.
void RunMembers(const FakeDriver& driver, const std::string& hosts,
                const std::function<void(Member&)>& body) {
  const int count = static_cast<int>(hosts.size());
  REQUIRE(count == RunSites(count, Isolation::kThreads, [&](const Site& site) {
            Member member{driver, site, hosts};
            body(member);
          }));
  REQUIRE(driver.Counter("nccl_communicators") == 0);
  REQUIRE(driver.Counter("allocated_bytes") == 0);
}

// Small whole numbers, with which no order of operations rounds.
Bytes Sample(DType dtype, int site, int64_t count) {
  std::vector<double> values;
  for (const std::byte noise : RandomBytes(count, site)) {
    values.push_back(std::array{1, 2, -1, 1}[static_cast<int>(noise) % 4]);
  }
  return Encode(dtype, values);
}

void CheckReduction(const Member& member, Communicator& communicator, DType dtype, ReduceOp op,
                    int64_t count) {
  std::vector<Bytes> inputs(member.site.count);
  for (int site = 0; site < member.site.count; ++site) inputs[site] = Sample(dtype, site, count);
  Expect(member.Allreduce(communicator, inputs[member.site.index], dtype, op) ==
             ReferenceReduce(dtype, op, inputs),
         absl::StrCat("the ", NameOf(op), " of ", count, " ", NameOf(dtype), " on ", member.hosts));
}

void CheckMean(const Member& member, Communicator& communicator, int64_t count) {
  constexpr DType kType = DType::kFloat16;
  const auto value = [](int site, int64_t at) {
    return std::array<double, 3>{static_cast<double>(site * site + at % 251), 65504,
                                 0x1p-24}[at % 3];
  };
  std::vector<double> own(count);
  for (int64_t at = 0; at < count; ++at) own[at] = value(member.site.index, at);
  const Bytes result =
      member.Allreduce(communicator, Encode(kType, own), kType, ReduceOp::kAverage);
  const std::vector<int> weights = member.site.MakeGroup("all").weights;
  for (int64_t at = 0; at < count; ++at) {
    double mean = 0;
    for (int site = 0; site < member.site.count; ++site) mean += weights[site] * value(site, at);
    mean /= std::reduce(weights.begin(), weights.end());
    // A mean is rounded once in each of the two rounds. That of equal values is exact.
    Expect(std::abs(Get(kType, result, at) - mean) <= (at % 3 == 0 ? mean * 0x1p-10 : 0),
           absl::StrCat("the weighted mean on ", member.hosts));
  }
  const OnGpu first(*member.gpu, result);
  Must(communicator.Broadcast({first.data(), result.size()}, 0));
  Expect(first.Read() == result, "the same bits on all sites");
}

TEST_CASE("Reductions are right however the GPUs are spread over hosts") {
  const std::string hosts = GENERATE("0", "000", "012", "0011", "0001", "1001120", "00000111");
  const FakeDriver driver(Settings(hosts));
  RunMembers(driver, hosts, [](Member& member) {
    const auto communicator = Must(member.Connect());
    for (const int64_t count : {0, 1, 37, 1021}) {
      CheckMean(member, *communicator, count);
      CheckReduction(member, *communicator, DType::kInt16, ReduceOp::kSum, count);
    }
    CheckReduction(member, *communicator, DType::kUint16, ReduceOp::kProduct, 301);
    CheckReduction(member, *communicator, DType::kFloat64, ReduceOp::kMin, 301);
    CheckReduction(member, *communicator, DType::kFloat32, ReduceOp::kSum, 301);
    const Bytes input = Encode(DType::kFloat32, {member.site.index == 0 ? NAN : 1.0});
    const Bytes most = member.Allreduce(*communicator, input, DType::kFloat32, ReduceOp::kMax);
    Expect(std::isnan(Get(DType::kFloat32, most, 0)), "a NaN wins a Max");
  });
}

TEST_CASE("A 16-bit average sends no more out of any host than NCCL's ring") {
  const std::string hosts = GENERATE("01", "00001111", "00112233", "0001", "0000012");
  constexpr int64_t kBytes = 48 << 10;
  const FakeDriver driver(Settings(hosts));
  const auto bytes_out = [&](ReduceOp op) {
    std::map<char, int64_t> bytes;
    for (const char host : hosts)
      bytes[host] = driver.Counter(std::string("nccl_bytes_out_of_") + host);
    RunMembers(driver, hosts, [&](Member& member) {
      member.Allreduce(*Must(member.Connect()), Bytes(kBytes), DType::kBfloat16, op);
    });
    for (auto& [host, sent] : bytes)
      sent = driver.Counter(std::string("nccl_bytes_out_of_") + host) - sent;
    return bytes;
  };
  const int64_t scalar_bytes = driver.Counter("scalar_bytes");
  const auto ring = bytes_out(ReduceOp::kSum), average = bytes_out(ReduceOp::kAverage);
  for (const auto& [host, bytes] : average) {
    INFO("host " << host << " of " << hosts);
    CHECK(bytes <= ring.at(host));
    CHECK(bytes == Approx(2.0 * kBytes * (ring.size() - 1) / ring.size()).epsilon(0.01));
  }
  CHECK(driver.Counter("scalar_bytes") == scalar_bytes);
}

TEST_CASE("A reduce-scatter is right, and its 16-bit average takes a slice out of a host once") {
  const std::string hosts = GENERATE("0", "000", "012", "0011", "0001", "1001120");
  const int unevenness = GENERATE(0, 40);
  const FakeDriver driver(Settings(hosts));
  std::vector<int64_t> offsets = {0};
  for (size_t site = 0; site < hosts.size(); ++site) {
    offsets.push_back(offsets.back() + 40 + unevenness * (1 - static_cast<int>(site) % 3));
  }
  const auto check = [&](DType dtype, ReduceOp op) {
    RunMembers(driver, hosts, [&](Member& member) {
      const std::vector<int> weights = member.site.MakeGroup("all").weights;
      const int ranks = std::reduce(weights.begin(), weights.end());
      std::vector<Bytes> inputs;
      for (size_t site = 0; site < hosts.size(); ++site) {
        inputs.push_back(Sample(dtype, static_cast<int>(site), offsets.back()));
      }
      const auto communicator = Must(member.Connect());
      const OnGpu data(*member.gpu, inputs[member.site.index]);
      Must(communicator->ReduceScatter(data.data(), offsets, dtype, op));
      const Bytes result = data.Read();
      const bool averages = op == ReduceOp::kAverage;
      for (int64_t at = offsets[member.site.index]; at < offsets[member.site.index + 1]; ++at) {
        double wanted = 0;
        for (size_t site = 0; site < hosts.size(); ++site) {
          wanted += Get(dtype, inputs[site], at) * (averages ? 1.0 * weights[site] / ranks : 1);
        }
        Expect(std::abs(Get(dtype, result, at) - wanted) <= (averages ? 0x1p-9 : 0),
               absl::StrCat("the ", NameOf(op), " of ", NameOf(dtype), " on ", hosts));
      }
    });
  };
  check(DType::kFloat32, ReduceOp::kSum);
  check(DType::kInt16, ReduceOp::kSum);
  const int64_t before = driver.Counter("nccl_bytes_out_of_0");
  check(DType::kFloat16, ReduceOp::kAverage);
  int64_t elsewhere = 0;
  for (size_t site = 0; site < hosts.size(); ++site) {
    if (hosts[site] != '0') elsewhere += 2 * (offsets[site + 1] - offsets[site]);
  }
  CHECK(driver.Counter("nccl_bytes_out_of_0") - before == elsewhere);
}

TEST_CASE("An idle communicator holds no scratch memory") {
  const FakeDriver driver(Settings("0011"));
  RunMembers(driver, "0011", [&](Member& member) {
    const auto communicator = Must(member.Connect());
    CheckMean(member, *communicator, 1000);
    while (member.gpu->Busy()) std::this_thread::yield();
    member.site.Meet("idle");
    Expect(driver.Counter("allocated_bytes") == 0, "no memory");
  });
}

TEST_CASE("A thread may use one communicator while another flushes, which then ends in order") {
  const FakeDriver driver(Settings("00"));
  const int64_t destroys = driver.Counter("nccl_destroys"), aborts = driver.Counter("nccl_aborts");
  RunMembers(driver, "00", [&](Member& member) {
    const auto removed = Must(member.Connect("removed")), kept = Must(member.Connect("kept"));
    Expect(!Must(removed->Flush()), "the fake needs a second call");
    Expect(member.Sum(*kept) == 2, "the sum");
    while (!Must(removed->Flush())) std::this_thread::yield();
  });
  CHECK(driver.Counter("nccl_destroys") - destroys == 2);
  CHECK(driver.Counter("nccl_aborts") - aborts == 2);
}

TEST_CASE("Other threads can abort stuck communicators, all at once") {
  const FakeDriver driver(Settings("001", "nccl-hangs=2@site1"));
  RunMembers(driver, "001", [&](Member& member) {
    std::array communicators = {Must(member.Connect("first")), Must(member.Connect("second"))};
    for (const auto& communicator : communicators)
      Expect(member.Sum(*communicator) == 3, "the sum");
    const OnGpu data(*member.gpu, Bytes(2000));
    for (const auto& communicator : communicators) {
      Must(communicator->Allreduce(data.data(), 1000, DType::kFloat16, ReduceOp::kAverage));
    }
    Expect(member.gpu->Busy(), "a stuck stream");
    std::vector<std::jthread> aborts;
    for (auto& communicator : communicators) aborts.emplace_back([&] { communicator.reset(); });
    aborts.clear();
    data.Read();
  });
}

TEST_CASE("After a cancelled call every call fails, and the communicator can be destroyed") {
  const FakeDriver driver(Settings("01"));
  RunMembers(driver, "01", [&](Member& member) {
    const auto communicator = Must(member.Connect());
    const OnGpu data(*member.gpu, Bytes(200));
    member.cancelled = true;
    Expect(absl::IsCancelled(
               communicator->Allreduce(data.data(), 100, DType::kFloat16, ReduceOp::kAverage)),
           "a cancelled call");
    member.cancelled = false;
    Expect(absl::IsCancelled(communicator->Broadcast({data.data(), 1}, 0)), "the first failure");
  });
}

TEST_CASE("A setup that never ends can be cancelled") {
  const FakeDriver driver(Settings("01", "nccl-init-hangs@site1"));
  std::atomic<Member*> stuck = nullptr;
  RunMembers(driver, "01", [&](Member& member) {
    if (member.site.index == 1) stuck = &member;
    const auto communicator = member.Connect();
    if (member.site.index == 0) stuck.load()->cancelled = true;
    Expect(member.site.index == 0 ? communicator.ok() : absl::IsCancelled(communicator.status()),
           "only site 1 is stuck");
  });
}

TEST_CASE("NCCL's errors reach the caller") {
  SECTION("at the setup") {
    const FakeDriver driver(Settings("00"));
    RunSites(2, Isolation::kThreads, [&](const Site& site) {
      Member member{driver, site, "00", Must(driver->OpenOrdinal(0))};
      Expect(absl::IsUnavailable(member.Connect().status()), "two sites can't share a GPU");
    });
    CHECK(driver.Counter("nccl_communicators") == 0);
  }
  SECTION("later") {
    const FakeDriver driver(Settings("01", "nccl-error=2"));
    RunMembers(driver, "01", [&](Member& member) {
      const auto communicator = Must(member.Connect());
      Expect(member.Sum(*communicator) == 2, "the sum");
      const OnGpu data(*member.gpu, Bytes(4));
      absl::Status status = communicator->Broadcast({data.data(), 4}, 0);
      while (status.ok()) status = communicator->Poll();
      Expect(absl::IsUnavailable(status) && !communicator->Flush().ok(), "a lasting failure");
    });
  }
}

TEST_CASE("In the fake NCCL, the last abort of a process waits for its siblings' GPUs") {
  const FakeDriver driver(Settings("00", "kernel-hangs"));
  const int64_t before = driver.Counter("nccl_ends_on_busy_gpus");
  std::atomic<bool> released = false;
  RunMembers(driver, "00", [&](Member& member) {
    auto communicator = Must(member.Connect());
    if (member.site.index == 0) {
      member.site.Meet("busy");
      communicator.reset();
      return Expect(released, "an abort that has waited");
    }
    communicator.reset();
    const OnGpu data(*member.gpu, Bytes(1));
    member.gpu->Run(std::array{Move{.count = 1, .rows = data.data(), .row_count = 1}},
                    /*through_host=*/false);
    member.site.Meet("busy");
    while (driver.Counter("nccl_ends_on_busy_gpus") == before) std::this_thread::yield();
    released = true;
    driver.Configure("");
  });
}

TEST_CASE("The fake NCCL can give wrong sums") {
  const FakeDriver driver(Settings("01", "nccl-wrong-sums=2@gpu1"));
  RunMembers(driver, "01", [&](Member& member) {
    const auto communicator = Must(member.Connect());
    Expect(member.Sum(*communicator) == 2, "a right sum");
    Expect((member.Sum(*communicator) == 2) == (member.site.index == 0), "a wrong one on GPU 1");
  });
}

}  // namespace
}  // namespace hvd
