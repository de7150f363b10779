#include "backends/fabric/device.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd::fabric {
namespace {

// Not `verbs;ofi_rxd`, which makes datagrams reliable in software, nor `psm3`, which also runs on
// sockets.
bool IsRdmaProvider(const fi_info& info) {
  constexpr std::array kNames = {"verbs;ofi_rxm", "efa", "cxi", "opx", "psm2"};
  return std::ranges::count(kNames, std::string(info.fabric_attr->prov_name)) > 0;
}

// What the verbs, efa, cxi and tcp providers all offer.
Info MakeHints(const Library& library) {
  Info hints(library.dupinfo(nullptr), library.freeinfo);
  hints->caps = FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  // These bits bind only those who register memory. Without FI_MR_LOCAL the provider does that:
  // it copies short messages, and keeps a cache of registrations for long ones.
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
  return hints;
}

// A list in libfabric's order of preference, or null. With an `address`, for listening there.
Info ListOffers(const Library& library, const char* address) {
  fi_info* list = nullptr;
  const int result = library.getinfo(kApiVersion, address, nullptr, address ? FI_SOURCE : 0,
                                     MakeHints(library).get(), &list);
  return {result == 0 ? list : nullptr, library.freeinfo};
}

bool UsesIp(const fi_info& info) {
  return info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
         info.addr_format == FI_SOCKADDR_IN6;
}

bool HasAddress(const fi_info& info, const std::string& address) {
  std::array<char, NI_MAXHOST> text{};
  return UsesIp(info) && info.src_addr != nullptr &&
         getnameinfo(static_cast<const sockaddr*>(info.src_addr), info.src_addrlen, text.data(),
                     text.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
         address == text.data();
}

bool IsDown(const fi_info& info) {
  return info.nic && info.nic->link_attr && info.nic->link_attr->state == FI_LINK_DOWN;
}

using Offers = std::vector<const fi_info*>;

absl::StatusOr<Offers> UsableOffers(const Library& library, const fi_info* list) {
  const std::string wanted = Setting("FI_PROVIDER");
  const bool named = !wanted.empty() && !absl::StartsWith(wanted, "^");  // ^ excludes providers.
  Offers offers;
  for (const fi_info* info = list; info != nullptr; info = info->next) {
    if ((named || IsRdmaProvider(*info)) && !IsDown(*info)) offers.push_back(info);
  }
  // IPv6 last, since an interface always has a link-local address, which may lead nowhere.
  std::stable_partition(offers.begin(), offers.end(),
                        [](const fi_info* info) { return info->addr_format != FI_SOCKADDR_IN6; });
  if (!offers.empty()) return offers;
  return absl::FailedPreconditionError(absl::StrCat(
      "libfabric ", library.Version(), " finds no ",
      named ? absl::StrCat("device for FI_PROVIDER=", wanted) : "RDMA device",
      " (`fi_info -t FI_EP_RDM` lists what it has, and FI_PROVIDER=tcp works without RDMA)"));
}

absl::StatusOr<Offers> OffersOfFirstDevice(const Offers& offers,
                                           const std::vector<std::string>& devices) {
  for (const std::string& device : devices) {
    Offers matching = offers;
    std::erase_if(matching, [&](const fi_info* it) { return device != it->domain_attr->name; });
    if (!matching.empty()) return matching;
  }
  std::set<std::string> present;
  for (const fi_info* info : offers) present.insert(info->domain_attr->name);
  return absl::FailedPreconditionError(
      absl::StrCat("HVD_FABRIC_DEVICE is ", absl::StrJoin(devices, ","),
                   ", but libfabric has only ", absl::StrJoin(present, ", ")));
}

}  // namespace

bool Device::IsRdma() const { return IsRdmaProvider(*info); }

absl::StatusOr<Device> ChooseDevice(const Options& options, const std::string& address) {
  HVD_ASSIGN_OR_RETURN(const Library library, Library::Load(options.library));
  const auto take = [&](const fi_info* info) {
    return Device{library, Info(library.dupinfo(info), library.freeinfo)};
  };
  const Info list = ListOffers(library, nullptr);
  HVD_ASSIGN_OR_RETURN(Offers offers, UsableOffers(library, list.get()));
  if (!options.devices.empty()) {
    HVD_ASSIGN_OR_RETURN(offers, OffersOfFirstDevice(offers, options.devices));
  }
  const fi_info& best = *offers.front();
  const auto is_like_best = [&](const fi_info& info) {
    return std::strcmp(info.fabric_attr->prov_name, best.fabric_attr->prov_name) == 0;
  };
  for (const fi_info* info : offers) {
    if (is_like_best(*info) && HasAddress(*info, address)) return take(info);
  }
  if (IsRdmaProvider(best) || !UsesIp(best) || !options.devices.empty()) return take(&best);
  // A provider on sockets lists only some addresses, such as 127.0.0.1 but not 127.0.0.2. It must
  // not listen anywhere but where the agent does.
  const Info bound = ListOffers(library, address.c_str());
  for (const fi_info* info = bound.get(); info != nullptr; info = info->next) {
    if (is_like_best(*info)) return take(info);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("libfabric's provider ", best.fabric_attr->prov_name, " can't listen on ",
                   address, ". Name a device in HVD_FABRIC_DEVICE"));
}

}  // namespace hvd::fabric
