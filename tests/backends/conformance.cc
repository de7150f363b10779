#include "tests/backends/conformance.h"

#include <catch2/catch.hpp>
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>

#include "absl/strings/str_cat.h"
#include "backends/compression/compressor.h"
#include "tests/backends/numbers.h"

namespace hvd {
namespace {

// One site's part in the checks of one group. Every site can work out what the others hold.
class Member {
 public:
  Member(Backend& backend, Group group)
      : group_(std::move(group)), collectives_(Must(backend.Open(group_))) {}

  Collectives& collectives() { return *collectives_; }

  // The inputs are chosen so that the result is exact in any order of operations.
  void CheckAllreduce(DType dtype, ReduceOp op, int64_t count) {
    const DType part = dtype == DType::kComplex64    ? DType::kFloat32
                       : dtype == DType::kComplex128 ? DType::kFloat64
                                                     : dtype;
    const bool rotates = IsComplex(dtype) && op == ReduceOp::kProduct;
    std::vector<Bytes> inputs(size());
    for (int at = 0; at < size(); ++at) {
      std::vector<double> values(kPeriod * (IsComplex(dtype) ? 2 : 1));
      const Bytes noise = RandomBytes(std::ssize(values), at + count);
      for (size_t i = 0; i < values.size(); ++i) {
        const int pick = static_cast<int>(noise[i]);
        values[i] = op == ReduceOp::kProduct ? std::array{1, 2, -1, 1}[pick % 4] : pick % 7 - 3;
        if (rotates) values[i] = 1;
      }
      inputs[at] = Encode(part, values);
    }
    Bytes expected = ReferenceReduce(part, op, inputs);
    if (rotates) {  // The powers of 1 + i.
      double real = 1;
      double imaginary = 0;
      for (int at = 0; at < size(); ++at) {
        real = real - std::exchange(imaginary, real + imaginary);
      }
      expected = Encode(part, {real, imaginary});
    }
    Bytes data = Repeat(inputs[group_.position], count * SizeOf(dtype));
    Must(collectives_->Allreduce(data.data(), count, dtype, op));
    bool right = data == Repeat(expected, std::ssize(data));
    if (rotates) {  // The sign of a zero depends on the order.
      right = true;
      for (int64_t i = 0; i < 2 * count; ++i) {
        right &= Get(part, data, i) == Get(part, expected, i % 2);
      }
    }
    Expect(right, absl::StrCat("the ", NameOf(op), " of ", count, " ", NameOf(dtype)));
  }

  void CheckMean(DType dtype, int64_t count) {
    const bool is_float16 = dtype == DType::kFloat16;
    const double largest = is_float16 ? 65504 : 0x1.fep127;
    const double smallest = is_float16 ? 0x1p-24 : 0x1p-133;
    double mean = 0;
    for (int at = 0; at < size(); ++at) mean += group_.weights[at] * (at + 1.0) * (at + 1.0);
    mean /= std::accumulate(group_.weights.begin(), group_.weights.end(), 0);
    const double mine = (group_.position + 1.0) * (group_.position + 1.0);
    Bytes data = Repeat(Encode(dtype, {mine, largest, smallest}), 2 * count);
    Must(collectives_->Allreduce(data.data(), count, dtype, ReduceOp::kAverage));
    const double tolerance = mean * (is_float16 ? 0x1p-11 : 0x1p-8) * std::min(size(), 4);
    bool right = true;
    for (int64_t i = 0; i < count; ++i) {
      const double value = Get(dtype, data, i);
      right &= i % 3 == 0 ? std::abs(value - mean) <= tolerance
                          : value == (i % 3 == 1 ? largest : smallest);
    }
    Expect(right, absl::StrCat("the weighted mean of ", count, " ", NameOf(dtype)));
    ExpectSameEverywhere(data);
  }

  // All sites must get the same bits, even from sums that round, NaNs, and zeros of both signs.
  void CheckSameBits(ReduceOp op, int64_t count) {
    Bytes data = RandomBytes(4 * count, group_.position);
    for (int64_t i = 0; i + 1 < count; i += 3) {
      Put(DType::kFloat32, data, i, 1.0 / static_cast<double>(3 + i + group_.position));
      Put(DType::kFloat32, data, i + 1, (group_.position + i) % 2 == 0 ? 0.0 : -0.0);
    }
    Must(collectives_->Allreduce(data.data(), count, DType::kFloat32, op));
    ExpectSameEverywhere(data);
  }

  // All values have one magnitude, so 8 bits lose next to nothing.
  void CheckCompressed(int64_t count) {
    const auto sign = [](int64_t i) { return i % kPeriod % 2 == 0 ? 1.F : -1.F; };
    std::vector<float> data(count);
    for (int64_t i = 0; i < count; ++i) data[i] = sign(i) * static_cast<float>(group_.position + 1);
    const Compressor::Piece piece = {.tensor = "t", .tensor_count = 1 << 30, .count = count};
    Must(Compressor(Compression::kInt8).Sum(*collectives_, data.data(), {&piece, 1}));
    bool right = true;
    for (int64_t i = 0; i < count; ++i) {
      right &= std::abs(data[i] * sign(i) - size() * (size() + 1) / 2.0) < 1e-3;
    }
    Expect(right, absl::StrCat("the compressed sum of ", count, " floats"));
    const auto bytes = std::as_bytes(std::span(data));
    ExpectSameEverywhere({bytes.begin(), bytes.end()});
  }

  // Checks an exact sum, a mean, and a compressed sum. Slices are uneven, and some are empty.
  void CheckReduceScatter(int64_t count) {
    std::vector<int64_t> offsets = {0};
    for (int at = 0; at < size(); ++at) offsets.push_back(offsets.back() + Uneven(count, at));
    const int64_t begin = offsets[group_.position], end = offsets[group_.position + 1];
    const double mine = group_.position + 1, sum = size() * (size() + 1) / 2.0;
    double mean = 0;
    for (int at = 0; at < size(); ++at) mean += group_.weights[at] * (at + 1.0);
    mean /= std::accumulate(group_.weights.begin(), group_.weights.end(), 0);

    std::vector<double> pattern(kPeriod);
    for (int64_t i = 0; i < kPeriod; ++i) pattern[i] = mine * static_cast<double>(i - 100);
    const auto check = [&](DType dtype, double factor, double tolerance, auto reduce) {
      Bytes data = Repeat(Encode(dtype, pattern), offsets.back() * SizeOf(dtype));
      Must(reduce(data.data()));
      bool right = true;
      for (int64_t i = begin; i < end; ++i) {
        const double wanted = factor * static_cast<double>(i % kPeriod - 100);
        right &= std::abs(Get(dtype, data, i) - wanted) <= tolerance * factor * 150;
      }
      Expect(right, absl::StrCat("a reduce-scatter of about ", count, " ", NameOf(dtype)));
    };
    check(DType::kInt32, sum, 0, [&](void* data) {
      return collectives_->ReduceScatter(data, offsets, DType::kInt32, ReduceOp::kSum);
    });
    check(DType::kFloat16, mean, 0x1p-11 * size(), [&](void* data) {
      return collectives_->ReduceScatter(data, offsets, DType::kFloat16, ReduceOp::kAverage);
    });
    std::vector<Compressor::Piece> pieces;
    for (int at = 0; at < size(); ++at) {
      const int64_t length = offsets[at + 1] - offsets[at];
      if (length > 0) pieces.push_back({"t", 1 << 30, offsets[at] + 1, length});
    }
    check(DType::kFloat32, sum, size() / 254.0, [&](void* data) {
      return Compressor(Compression::kInt8)
          .SumScattered(*collectives_, static_cast<float*>(data), pieces, offsets, group_.position);
    });
  }

  void CheckBroadcast(int64_t bytes, int root) {
    Bytes data = RandomBytes(bytes, group_.position);
    Must(collectives_->Broadcast(data, root));
    Expect(data == RandomBytes(bytes, root), absl::StrCat(bytes, " bytes from site ", root));
  }

  void CheckAllgather(int64_t bytes) {
    std::vector<int64_t> offsets = {0};
    Bytes expected;
    Bytes data;
    for (int at = 0; at < size(); ++at) {
      Bytes share = RandomBytes(Uneven(bytes, at), at);
      expected.insert(expected.end(), share.begin(), share.end());
      if (at != group_.position) share.assign(share.size(), {});
      data.insert(data.end(), share.begin(), share.end());
      offsets.push_back(std::ssize(data));
    }
    Must(collectives_->Allgather(data.data(), offsets));
    Expect(data == expected, absl::StrCat("an allgather of about ", bytes, " bytes"));
  }

  void CheckAlltoall(int64_t bytes) {
    const auto message = [&](int from, int to) {
      return RandomBytes(Uneven(bytes, 2 * from + to), 100 * from + to);
    };
    std::vector<Bytes> sent(size());
    std::vector<Bytes> received(size());
    std::vector<Bytes> expected(size());
    for (int at = 0; at < size(); ++at) {
      sent[at] = message(group_.position, at);
      expected[at] = at == group_.position ? Bytes(3) : message(at, group_.position);
      received[at].resize(expected[at].size());
    }
    using Spans = std::vector<std::span<std::byte>>;
    Must(collectives_->Alltoall(Spans(sent.begin(), sent.end()),
                                Spans(received.begin(), received.end())));
    Expect(received == expected, absl::StrCat("an alltoall of about ", bytes, " bytes"));
  }

  void CheckEachKind(int64_t bytes) {
    CheckAllreduce(DType::kInt32, ReduceOp::kSum, bytes / 4);
    CheckMean(DType::kFloat16, std::min<int64_t>(bytes / 2, 40'000));
    CheckBroadcast(bytes, static_cast<int>(bytes % size()));
    CheckCompressed(std::min<int64_t>(bytes, 70'000));
    CheckReduceScatter(std::min<int64_t>(bytes / 2, 70'000));
    CheckAllgather(bytes);
    CheckAlltoall(bytes);
  }

  int size() const { return static_cast<int>(group_.sites.size()); }

 private:
  // A prime, so that a piece in the wrong place shows.
  static constexpr int64_t kPeriod = 251;

  static Bytes Repeat(const Bytes& pattern, int64_t bytes) {
    Bytes data(bytes);
    for (int64_t at = 0; at < bytes; at += std::ssize(pattern)) {
      std::copy_n(pattern.begin(), std::min(std::ssize(pattern), bytes - at), &data[at]);
    }
    return data;
  }

  // The size of one site's share: 0, 1 or 2 times bytes / size().
  int64_t Uneven(int64_t bytes, int index) const {
    return (bytes + size() - 1) / size() * ((index + bytes) % 3);
  }

  void ExpectSameEverywhere(const Bytes& data) {
    Bytes first = data;
    Must(collectives_->Broadcast(first, 0));
    Expect(first == data, "the same bits on all sites");
  }

  Group group_;
  std::unique_ptr<Collectives> collectives_;
};

void CheckResults(const Site& site, Backend& backend, int64_t large_bytes) {
  Member all(backend, site.MakeGroup("all"));
  for (int type = 0; type < kDTypeCount; ++type) {
    const auto dtype = static_cast<DType>(type);
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin, ReduceOp::kMax, ReduceOp::kProduct}) {
      if (IsComplex(dtype) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) continue;
      all.CheckAllreduce(dtype, op, 37);
    }
  }
  for (const int64_t bytes : {0L, 1L, 4L, 23L, 1021L, large_bytes}) all.CheckEachKind(bytes);
  for (const int64_t bytes : {100L, large_bytes / 3}) {
    for (int root = 0; root < site.count; ++root) all.CheckBroadcast(bytes, root);
    all.CheckMean(DType::kBfloat16, bytes / 2);
    all.CheckAllreduce(DType::kComplex128, ReduceOp::kSum, bytes / 16);
    all.CheckSameBits(ReduceOp::kSum, bytes / 4);
    all.CheckSameBits(ReduceOp::kMin, bytes / 4);
  }

  // Overlapping groups, used in turn. Sites that are outside a group run ahead of its members.
  std::vector<Member> groups;
  const std::vector<std::function<bool(int)>> memberships = {[](int at) { return at % 2 == 0; },
                                                             [](int at) { return at % 4 != 0; }};
  for (size_t i = 0; i < memberships.size(); ++i) {
    if (!memberships[i](site.index)) continue;
    groups.emplace_back(backend, site.MakeGroup(absl::StrCat("some", i), memberships[i]));
  }
  for (const int64_t bytes : {50L, large_bytes / 2}) {
    for (Member& group : groups) group.CheckEachKind(bytes);
    all.CheckAllreduce(DType::kFloat32, ReduceOp::kSum, bytes / 4);
  }
}

// Runs `call` on all sites but the last. The call waits for that site, so only an abort ends it.
void ExpectAbortEnds(const Site& site, Backend& backend,
                     const std::function<absl::Status()>& call) {
  if (site.index + 1 < site.count) {
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      backend.Abort();
    });
    Expect(!call().ok(), "an aborted call fails");
  }
  site.Meet("aborted");
  backend.Abort();
  Expect(!call().ok(), "a call after an abort fails");
}

}  // namespace

void CheckConformance(const Subject& subject) {
  for (const int count : subject.site_counts) {
    INFO("results on " << count << " sites");
    REQUIRE(count == RunSites(count, subject.isolation, [&](const Site& site) {
              const auto backend = subject.make(site);
              CheckResults(site, *backend, subject.large_bytes);
              site.Meet("checked");  // As in a job, where no agent leaves before all have finished.
            }));
  }
  for (const int64_t bytes : {8L, subject.large_bytes}) {
    INFO("aborting an allreduce of " << bytes << " bytes");
    REQUIRE(3 == RunSites(3, subject.isolation, [&](const Site& site) {
              const auto backend = subject.make(site);
              Member all(*backend, site.MakeGroup("all"));
              site.Meet("opened");
              ExpectAbortEnds(site, *backend, [&] {
                Bytes data(bytes);  // Freed at once, so that ASan sees any later use.
                return all.collectives().Allreduce(data.data(), bytes, DType::kUint8,
                                                   ReduceOp::kSum);
              });
            }));
  }
  INFO("aborting an Open()");
  REQUIRE(3 == RunSites(3, subject.isolation, [&](const Site& site) {
            const auto backend = subject.make(site);
            ExpectAbortEnds(site, *backend,
                            [&] { return backend->Open(site.MakeGroup("all")).status(); });
          }));
}

}  // namespace hvd
