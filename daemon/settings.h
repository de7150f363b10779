#ifndef HVD_DAEMON_SETTINGS_H_
#define HVD_DAEMON_SETTINGS_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "backends/compression/block_codec.h"
#include "backends/tcp/paths.h"
#include "daemon/autotune/tuner.h"
#include "daemon/log.h"
#include "daemon/negotiation/negotiator.h"
#include "rendezvous/generation.h"

namespace hvd {

// What carries CPU tensors between hosts, unless oneCCL does.
enum class TransportKind { kGloo, kTcp, kFabric };

// Unless the user has set it, the agent adds it to a rank's variables: see WithLinkSpeed().
inline constexpr char kLinkSpeedVariable[] = "HVD_LINK_MEGABITS";

// What rank 0's environment says at init(), for the whole generation. docs/settings.md has the
// variables.
struct Settings {
  NegotiationOptions negotiation;
  int cache_capacity = 8192;  // Requests for each link, and standing plans for each set.
  Geometry geometry{.slice_bytes = 128 << 10,
                    .depth = 4,
                    .chunk_bytes = 2 << 20,
                    .device_chunk_bytes = 64 << 20,
                    .parcel_bytes = 4 << 10};
  int64_t tree_threshold_bytes = 64 << 10;
  bool use_oneccl = false;
  TransportKind transport = TransportKind::kGloo;
  bool encrypt = false;
  TcpOptions tcp;
  Compression compression = Compression::kNone;
  std::optional<TunerOptions> autotune;
  std::string autotune_log;
  bool has_timeline = false;
  SetTimeline timeline;  // With no path, rank 0 may start it later.
  bool elastic = false;
  LogLevel log_level = LogLevel::kWarning;
  bool log_time = true;

  // An error names the variable. `hosts` changes only defaults, and is 0 if it is not yet known.
  static absl::StatusOr<Settings> Parse(const Variables& variables, size_t hosts = 0);
};

}  // namespace hvd

#endif  // HVD_DAEMON_SETTINGS_H_
