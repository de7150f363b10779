#include "daemon/exchange/network_report.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "backends/fabric/device.h"
#include "backends/fabric/rdma_devices.h"
#include "platform/tcp.h"

namespace hvd {
namespace {

const char* TransportNameOf(const Settings& settings) {
  if (settings.use_oneccl) return "oneccl";
  switch (settings.transport) {
    case TransportKind::kGloo:
      return "gloo";
    case TransportKind::kTcp:
      return "tcp";
    case TransportKind::kFabric:
      return "fabric";
  }
  return "";
}

std::string ErrorLine(const absl::Status& status) {
  return absl::StrCat("error=", status.message(), "\n");
}

}  // namespace

Variables WithLinkSpeed(Variables variables, const std::string& address) {
  // It has no speed of its own, and is faster than one of Gloo's pairs.
  constexpr int kLoopbackMegabits = 20'000;
  std::string& speed = variables[kLinkSpeedVariable];
  const absl::StatusOr<Settings> settings = Settings::Parse(variables);
  const absl::StatusOr<std::vector<Interface>> all = ListInterfaces();
  if (!speed.empty() || !settings.ok() || !all.ok()) return variables;
  int megabits = 0;
  for (const Interface& each :
       OfferInterfaces(*all, address, settings->tcp).value_or(std::vector<Interface>())) {
    megabits += each.megabits;
  }
  const bool is_loopback = InterfaceWithAddress(address).value_or("lo") == "lo";
  speed = absl::StrCat(is_loopback ? kLoopbackMegabits : megabits);
  return variables;
}

void WarnOfIdleRdma(const Generation& generation, int host, const Settings& settings,
                    const Log& log) {
  if (generation.number != 1 || host != 0 || generation.hosts.size() == 1) return;
  const auto chosen = generation.settings.find("HVD_TRANSPORT");
  if (chosen != generation.settings.end() && !chosen->second.empty()) return;
  if (settings.use_oneccl || settings.encrypt) return;
  const std::set<std::string> devices = fabric::ActiveRdmaDevices();
  if (devices.empty()) return;
  if (InterfaceWithAddress(generation.hosts[host].address).value_or("") == "lo") return;
  log.Write(LogLevel::kWarning,
            absl::StrCat("CPU tensors cross between hosts over TCP, although this host has RDMA (",
                         absl::StrJoin(devices, ", "),
                         "). HVD_TRANSPORT=fabric uses it, and HVD_TRANSPORT=",
                         TransportNameOf(settings), " turns this warning off"));
}

std::string ReportTransport(const std::string& address) {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(*entry, absl::MaxSplits('=', 1))));
  }
  const absl::StatusOr<Settings> settings = Settings::Parse(WithLinkSpeed(variables, address));
  if (!settings.ok()) return ErrorLine(settings.status());
  return absl::StrCat("transport=", TransportNameOf(*settings),
                      "\nencrypts=", settings->encrypt ? 1 : 0,
                      "\nrdma_devices=", absl::StrJoin(fabric::ActiveRdmaDevices(), ","), "\n");
}

std::string ReportFabric(const std::string& address) {
  const fabric::Options options = fabric::Options::FromEnvironment();
  const auto library = fabric::Library::Load(options.library);
  if (!library.ok()) return ErrorLine(library.status());
  const std::string version = absl::StrCat("version=", library->Version(), "\n");
  auto device = fabric::ChooseDevice(options, address);
  if (!device.ok()) return version + ErrorLine(device.status());
  return absl::StrCat(version, "provider=", device->provider(), "\ndevice=", device->name(),
                      "\nis_rdma=", device->IsRdma() ? 1 : 0, "\n");
}

}  // namespace hvd
