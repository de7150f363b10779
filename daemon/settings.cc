#include "daemon/settings.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "daemon/encryption.h"
#include "platform/status_macros.h"
#include "proto/byte_ring.h"

namespace hvd {
namespace {

// Leaves a value alone if its variable is unset or empty, and keeps the first error.
class Reader {
 public:
  explicit Reader(const Variables& variables) : variables_(variables) {}

  const absl::Status& status() const { return status_; }

  template <typename T>
  void Integer(const char* name, T& value, int64_t lowest, int64_t highest) {
    if (Text(name).empty()) return;
    int64_t number = 0;
    if (!absl::SimpleAtoi(Text(name), &number) || number < lowest || number > highest) {
      return Refuse(name, absl::StrCat("a whole number from ", lowest, " to ", highest));
    }
    value = static_cast<T>(number);
  }

  // Rounded down to whole cache lines.
  void Bytes(const char* name, int64_t& value, int64_t highest) {
    Integer(name, value, kCacheLine, highest);
    value -= value % kCacheLine;
  }

  void Ticks(const char* name, int64_t& ticks, double least_seconds = 0) {
    if (Text(name).empty()) return;
    double seconds = 0;
    if (!absl::SimpleAtod(Text(name), &seconds) || !(seconds >= least_seconds && seconds <= 1e10)) {
      return Refuse(name, absl::StrCat("a number of seconds, at least ", least_seconds));
    }
    ticks = static_cast<int64_t>(std::ceil(std::chrono::duration<double>(seconds) / kTick));
  }

  void Fraction(const char* name, double& value) {
    if (!Text(name).empty() &&
        !(absl::SimpleAtod(Text(name), &value) && value >= 0 && value <= 1)) {
      Refuse(name, "a number from 0 to 1");
    }
  }

  bool Switch(const char* name) {
    bool on = false;
    if (int64_t number = 0; absl::SimpleAtoi(Text(name), &number)) return number > 0;
    if (!Text(name).empty() && !absl::SimpleAtob(Text(name), &on)) Refuse(name, "0 or 1");
    return on;
  }

  // `words` are in lower case, and in the order of the enumeration.
  template <typename T>
  void Choice(const char* name, T& value, std::initializer_list<const char*> words) {
    if (Text(name).empty()) return;
    const auto* found = std::ranges::find(words, absl::AsciiStrToLower(Text(name)));
    if (found == words.end()) return Refuse(name, "one of " + absl::StrJoin(words, ", "));
    value = static_cast<T>(found - words.begin());
  }

  void Routes(const char* name, std::vector<GpuRoute>& routes) {
    for (const absl::string_view word :
         absl::StrSplit(Text(name), absl::ByAnyChar(", "), absl::SkipEmpty())) {
      const auto* found = std::ranges::find(kGpuRouteNames, absl::AsciiStrToLower(word));
      if (found == kGpuRouteNames.end()) {
        return Refuse(name, "one or more of " + absl::StrJoin(kGpuRouteNames, ", "));
      }
      routes.push_back(static_cast<GpuRoute>(found - kGpuRouteNames.begin()));
    }
  }

  absl::string_view Text(const char* name) const {
    const auto found = variables_.find(name);
    return found == variables_.end() ? "" : absl::StripAsciiWhitespace(found->second);
  }

 private:
  void Refuse(const char* name, const std::string& wanted) {
    status_.Update(absl::InvalidArgumentError(
        absl::StrCat(name, " is \"", Text(name), "\", but must be ", wanted)));
  }

  const Variables& variables_;
  absl::Status status_;
};

void ReadTcp(Reader& read, TcpOptions& tcp) {
  read.Integer("HVD_TCP_CONNECTIONS", tcp.connections, 1, kMostConnectionsOnPath);
  read.Integer(kLinkSpeedVariable, tcp.link_megabits, 0, 100'000'000);
  read.Integer("HVD_TCP_THREADS", tcp.threads, 1, 64);
  tcp.interfaces =
      absl::StrSplit(read.Text("HVD_TCP_INTERFACES"), absl::ByAnyChar(", "), absl::SkipEmpty());
  // The user has chosen a network.
  tcp.main_interface_only = !read.Text("HOROVOD_GLOO_IFACE").empty();
}

// The autotuner leaves alone what the user has set, and what would change a deterministic result.
void ReadAutotune(Reader& read, Settings& settings) {
  TunerOptions& options = settings.autotune.emplace();
  read.Integer("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", options.warmup_samples, 0, INT32_MAX);
  read.Integer("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", options.steps_per_sample, 0, INT32_MAX);
  read.Integer("HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", options.max_samples, 0, INT32_MAX);
  read.Fraction("HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", options.noise);
  settings.autotune_log = std::string(read.Text("HOROVOD_AUTOTUNE_LOG"));

  int64_t& chunk_bytes = settings.geometry.chunk_bytes;
  options.initial = {settings.negotiation.fusion_bytes, chunk_bytes, settings.tree_threshold_bytes};
  if (read.Switch("HVD_DETERMINISTIC")) return;
  const auto offer = [&](TunedSetting setting, const char* name, int64_t lowest, int64_t highest) {
    if (!read.Text(name).empty()) return;
    for (int64_t bytes = lowest; bytes <= highest; bytes *= 2) {
      options.choices[setting].push_back(bytes);
    }
  };
  offer(kFusionBytes, "HOROVOD_FUSION_THRESHOLD", 1 << 20, 256 << 20);
  offer(kChunkBytes, "HVD_CHUNK_BYTES", 256 << 10, 16 << 20);
  if (!settings.use_oneccl)
    offer(kTreeThresholdBytes, "HVD_TREE_THRESHOLD_BYTES", 8 << 10, 1 << 20);
  // Windows must have room for the largest chunk that the autotuner may try.
  if (!options.choices[kChunkBytes].empty()) chunk_bytes = options.choices[kChunkBytes].back();
}

}  // namespace

absl::StatusOr<Settings> Settings::Parse(const Variables& variables, size_t hosts) {
  Settings settings;
  Reader read(variables);

  NegotiationOptions& negotiation = settings.negotiation;
  read.Integer("HOROVOD_FUSION_THRESHOLD", negotiation.fusion_bytes, 0, int64_t{1} << 50);
  if (read.Switch("HVD_DETERMINISTIC")) negotiation.fusion_bytes = 0;
  read.Integer("HOROVOD_CACHE_CAPACITY", settings.cache_capacity, 0, INT32_MAX);
  read.Ticks("HOROVOD_STALL_CHECK_TIME_SECONDS", negotiation.stall.warning);
  negotiation.stall.warning = std::max<int64_t>(negotiation.stall.warning, 1);
  read.Ticks("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", negotiation.stall.failure);
  if (read.Switch("HOROVOD_STALL_CHECK_DISABLE")) negotiation.stall = {};
  read.Ticks("HVD_SILENCE_TIMEOUT_SECONDS", negotiation.silence_ticks, 1);

  Geometry& geometry = settings.geometry;
  read.Bytes("HVD_SLICE_BYTES", geometry.slice_bytes, 16 << 20);
  read.Integer("HVD_WINDOW_DEPTH", geometry.depth, 2, 64);
  // A ring of two has few steps to spread a chunk over, and a smaller one keeps the link busier.
  if (hosts == 2) geometry.chunk_bytes = 1 << 20;
  read.Bytes("HVD_CHUNK_BYTES", geometry.chunk_bytes, 1 << 30);
  read.Bytes("HVD_GPU_CHUNK_BYTES", geometry.device_chunk_bytes, int64_t{1} << 40);
  geometry.always_exchange = read.Switch("HVD_FORCE_EXCHANGE");
  read.Integer("HVD_PARCEL_BYTES", geometry.parcel_bytes, 0, 256 << 10);
  negotiation.routes.always_exchange = geometry.always_exchange;
  read.Routes("HVD_GPU_ROUTE", negotiation.routes.wanted);
  read.Ticks("HVD_GPU_CHECK_TIMEOUT_SECONDS", negotiation.routes.deadline_ticks, 1);
  read.Integer("HVD_TREE_THRESHOLD_BYTES", settings.tree_threshold_bytes, 0, 1 << 30);

  read.Choice("HVD_COMPRESSION", settings.compression, {"none", "fp16", "bf16", "int8"});
  int operations = 0;  // Programs that ask for MPI get Gloo.
  read.Choice("HOROVOD_CPU_OPERATIONS", operations, {"gloo", "ccl", "mpi"});
  settings.use_oneccl = operations == 1;
  settings.encrypt = settings.tcp.encrypt = read.Switch("HVD_ENCRYPT");
  ReadTcp(read, settings.tcp);
  if (settings.encrypt || NeedsDirectTcp(settings.tcp)) settings.transport = TransportKind::kTcp;
  read.Choice("HVD_TRANSPORT", settings.transport, {"gloo", "tcp", "fabric"});
  if (read.Switch("HOROVOD_AUTOTUNE")) ReadAutotune(read, settings);

  const absl::string_view timeline = read.Text("HOROVOD_TIMELINE");
  settings.has_timeline = !timeline.empty();
  if (timeline != "DYNAMIC") settings.timeline.path = std::string(timeline);
  settings.timeline.mark_cycles = read.Switch("HOROVOD_TIMELINE_MARK_CYCLES");
  settings.elastic = read.Text("HOROVOD_ELASTIC") == "1";

  read.Choice("HOROVOD_LOG_LEVEL", settings.log_level,
              {"trace", "debug", "info", "warning", "error", "fatal"});
  settings.log_time = !read.Switch("HOROVOD_LOG_HIDE_TIME");
  if (!read.status().ok()) return read.status();
  if (settings.encrypt) HVD_RETURN_IF_ERROR(ConfineToEncrypted(variables, settings));
  return settings;
}

}  // namespace hvd
