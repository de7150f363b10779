#include "backends/tcp/paths.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace hvd {
namespace {

// What one thread fills, in Mbit/s each way. See docs/performance.md.
constexpr int kMegabitsPerThread = 15'000;
constexpr int kEncryptedMegabitsPerThread = 7'000;
// The kernel receives each connection on one processor.
constexpr int kMegabitsPerConnection = 10'000;
constexpr int kMostChosenConnections = 16;  // To one peer, on all paths together.
// The rest are left for training.
constexpr int kProcessorsPerThread = 4;

int CountToFill(int64_t megabits, int each, int most) {
  return static_cast<int>(std::clamp<int64_t>((megabits + each - 1) / each, 1, std::max(most, 1)));
}

bool IsIpv6(const std::string& address) { return address.find(':') != std::string::npos; }

}  // namespace

bool NeedsDirectTcp(const TcpOptions& options) {
  return options.link_megabits > kMegabitsPerConnection || options.connections > 0 ||
         options.threads > 0 || !options.interfaces.empty();
}

absl::StatusOr<std::vector<Interface>> OfferInterfaces(std::span<const Interface> all,
                                                       const std::string& main_address,
                                                       const TcpOptions& options) {
  std::vector<Interface> offer;
  if (!options.interfaces.empty()) {
    for (const std::string& name : options.interfaces) {
      const auto found = std::ranges::find(all, name, &Interface::name);
      if (found != all.end()) offer.push_back(*found);
    }
    if (!offer.empty()) return offer;
    return absl::InvalidArgumentError("No network interface named " +
                                      absl::StrJoin(options.interfaces, " or ") +
                                      " is up and has an address");
  }

  const auto found = std::ranges::find(all, main_address, &Interface::address);
  const Interface main = found == all.end() ? Interface{.address = main_address} : *found;
  offer.push_back(main);
  if (options.main_interface_only || main.megabits == 0) return offer;
  for (const Interface& other : all) {
    // Within one subnet, the routing table would send all packets through the same interface.
    const bool is_new = std::ranges::none_of(offer, [&](const Interface& offered) {
      return offered.name == other.name || offered.subnet == other.subnet;
    });
    if (is_new && other.has_hardware && other.megabits >= main.megabits &&
        IsIpv6(other.address) == IsIpv6(main_address)) {
      offer.push_back(other);
    }
  }
  return offer;
}

std::vector<TcpPath> PlanPaths(std::span<const Interface> acceptor,
                               std::span<const Interface> opener, const TcpOptions& options) {
  std::vector<TcpPath> paths;
  const auto add = [&](const Interface& accepting, const Interface& opening, bool required) {
    const int megabits = std::min(accepting.megabits, opening.megabits);
    const auto most_paths = static_cast<int>(std::min(acceptor.size(), opener.size()));
    const int chosen =
        CountToFill(megabits, kMegabitsPerConnection, kMostChosenConnections / most_paths);
    paths.push_back({accepting.address, megabits,
                     options.connections > 0 ? options.connections : chosen, required});
  };
  const size_t in_order = options.interfaces.empty() ? 1 : std::min(acceptor.size(), opener.size());
  for (size_t i = 0; i < in_order; ++i) add(acceptor[i], opener[i], /*required=*/true);
  if (!options.interfaces.empty()) return paths;

  for (const Interface& accepting : acceptor.subspan(1)) {
    for (const Interface& opening : opener.subspan(1)) {
      // With equal addresses, each host has a private network of its own.
      if (accepting.subnet == opening.subnet && accepting.address != opening.address) {
        add(accepting, opening, /*required=*/false);
      }
    }
  }
  return paths;
}

std::vector<bool> KeepPaths(std::span<const TcpPath> paths, const std::vector<bool>& connected,
                            const TcpOptions& options) {
  if (!options.interfaces.empty()) return connected;
  int fastest = 0;
  for (size_t i = 0; i < paths.size(); ++i) {
    if (connected[i]) fastest = std::max(fastest, paths[i].megabits);
  }
  std::vector<bool> kept(paths.size());
  for (size_t i = 0; i < paths.size(); ++i) kept[i] = connected[i] && paths[i].megabits == fastest;
  return kept;
}

int ThreadsFor(std::span<const Interface> offer, int processors, const TcpOptions& options) {
  if (options.threads > 0) return options.threads;
  int64_t megabits = 0;
  for (const Interface& interface : offer) megabits += interface.megabits;
  return CountToFill(megabits, options.encrypt ? kEncryptedMegabitsPerThread : kMegabitsPerThread,
                     processors / kProcessorsPerThread);
}

}  // namespace hvd
