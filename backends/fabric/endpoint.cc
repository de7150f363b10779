#include "backends/fabric/endpoint.h"

#include <poll.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"

namespace hvd::fabric {
namespace {

// Calls `open`, which returns its object through its argument.
template <typename T, typename Closer, typename Opener>
int OpenInto(std::unique_ptr<T, Closer>& owner, const Opener& open) {
  T* object = nullptr;
  const int result = open(&object);
  owner.reset(result == 0 ? object : nullptr);
  return result;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Open(Device device, int peers,
                                                         bool use_wait_object) {
  std::unique_ptr<Endpoint> endpoint(new Endpoint(std::move(device)));
  HVD_RETURN_IF_ERROR(endpoint->OpenParts(peers, use_wait_object));
  return endpoint;
}

absl::Status Endpoint::Check(const char* call, int result) const {
  if (result == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "libfabric's provider ", device_.provider(), " fails on ", device_.name(), " in ",
      device_.library.Explain(call, result), result == -FI_ENOMEM ? " (see `ulimit -l`)" : ""));
}

absl::Status Endpoint::OpenParts(int peers, bool use_wait_object) {
  fi_info* info = device_.info.get();
  HVD_RETURN_IF_ERROR(Check("fi_fabric", OpenInto(fabric_, [&](fid_fabric** out) {
                              return device_.library.fabric(info->fabric_attr, out, nullptr);
                            })));
  HVD_RETURN_IF_ERROR(Check("fi_domain", OpenInto(domain_, [&](fid_domain** out) {
                              return fi_domain(fabric_.get(), info, out, nullptr);
                            })));
  fi_av_attr table{.type = FI_AV_TABLE, .count = static_cast<size_t>(peers)};
  HVD_RETURN_IF_ERROR(Check("fi_av_open", OpenInto(addresses_, [&](fid_av** out) {
                              return fi_av_open(domain_.get(), &table, out, nullptr);
                            })));
  HVD_RETURN_IF_ERROR(OpenCompletionQueue(use_wait_object));
  HVD_RETURN_IF_ERROR(Check("fi_endpoint", OpenInto(endpoint_, [&](fid_ep** out) {
                              return fi_endpoint(domain_.get(), info, out, nullptr);
                            })));
  fid_ep* endpoint = endpoint_.get();
  HVD_RETURN_IF_ERROR(Check("fi_ep_bind", fi_ep_bind(endpoint, &addresses_->fid, 0)));
  HVD_RETURN_IF_ERROR(
      Check("fi_ep_bind", fi_ep_bind(endpoint, &queue_->fid, FI_TRANSMIT | FI_RECV)));
  // Where a provider reports errors that belong to no operation. Not all have a use for it.
  fi_eq_attr events{.wait_obj = FI_WAIT_UNSPEC};
  OpenInto(events_, [&](fid_eq** out) { return fi_eq_open(fabric_.get(), &events, out, nullptr); });
  if (events_ && fi_ep_bind(endpoint, &events_->fid, 0) != 0) events_.reset();
  if (const absl::Status enabled = Check("fi_enable", fi_enable(endpoint)); !enabled.ok()) {
    // The verbs provider sizes a queue for that many peers, which Soft-RoCE for one can't make.
    return absl::FailedPreconditionError(
        absl::StrCat(enabled.message(), ". A small device may need FI_UNIVERSE_SIZE=", peers));
  }

  size_t size = 256;
  address_.resize(size);
  HVD_RETURN_IF_ERROR(Check("fi_getname", fi_getname(&endpoint->fid, address_.data(), &size)));
  address_.resize(size);
  return absl::OkStatus();
}

absl::Status Endpoint::OpenCompletionQueue(bool use_wait_object) {
  const auto open = [&](fi_wait_obj wait_object) {
    fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = wait_object};
    return OpenInto(
        queue_, [&](fid_cq** out) { return fi_cq_open(domain_.get(), &attributes, out, nullptr); });
  };
  if (use_wait_object && open(FI_WAIT_FD) == 0 &&
      fi_control(&queue_->fid, FI_GETWAIT, &wait_fd_) == 0) {
    return absl::OkStatus();
  }
  wait_fd_ = -1;
  return Check("fi_cq_open", open(FI_WAIT_NONE));
}

int Endpoint::tag_bits() const {
  return static_cast<int>(std::bit_width(device_.info->ep_attr->mem_tag_format));
}

size_t Endpoint::slots() const {
  return std::min(device_.info->tx_attr->size, device_.info->rx_attr->size);
}

absl::StatusOr<fi_addr_t> Endpoint::AddPeer(const std::string& address) {
  // libfabric reads as many bytes as its own addresses have, or else up to a zero.
  const bool whole = device_.info->addr_format == FI_ADDR_STR || address.size() == address_.size();
  fi_addr_t peer = FI_ADDR_NOTAVAIL;
  if (!whole || fi_av_insert(addresses_.get(), address.c_str(), 1, &peer, 0, nullptr) != 1) {
    return absl::FailedPreconditionError("libfabric refuses its address");
  }
  return peer;
}

absl::StatusOr<bool> Endpoint::Posted(const char* call, ssize_t result) const {
  if (result == 0 || result == -FI_EAGAIN) return result == 0;
  return absl::UnavailableError(device_.library.Explain(call, result));
}

absl::StatusOr<bool> Endpoint::Send(Operation& operation, fi_addr_t peer, uint64_t flags) {
  const std::span<std::byte> data = operation.data;
  if (flags == 0) {
    return Posted("fi_tsend", fi_tsend(endpoint_.get(), data.data(), data.size(), nullptr, peer,
                                       operation.tag, &operation));
  }
  const iovec part{data.data(), data.size()};
  void* no_registration = nullptr;
  const fi_msg_tagged message{.msg_iov = &part,
                              .desc = &no_registration,
                              .iov_count = 1,
                              .addr = peer,
                              .tag = operation.tag,
                              .context = &operation};
  return Posted("fi_tsendmsg", fi_tsendmsg(endpoint_.get(), &message, flags | FI_COMPLETION));
}

absl::StatusOr<bool> Endpoint::Receive(Operation& operation, uint64_t ignored_tag_bits) {
  return Posted("fi_trecv",
                fi_trecv(endpoint_.get(), operation.data.data(), operation.data.size(), nullptr,
                         FI_ADDR_UNSPEC, operation.tag, ignored_tag_bits, &operation));
}

absl::StatusOr<std::span<const Completion>> Endpoint::Poll() {
  completions_.clear();
  std::array<fi_cq_tagged_entry, 16> entries;
  ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
  for (ssize_t i = 0; i < count; ++i) {
    completions_.push_back(
        {static_cast<Operation*>(entries[i].op_context), entries[i].len, entries[i].tag, {}});
  }
  if (count == -FI_EAVAIL) {
    fi_cq_err_entry error{};
    count = fi_cq_readerr(queue_.get(), &error, 0);
    if (count > 0) {
      completions_.push_back({.operation = static_cast<Operation*>(error.op_context),
                              .status = absl::UnavailableError(absl::StrCat(
                                  device_.library.Explain("libfabric", error.err), " (",
                                  device_.provider(), "'s code ", error.prov_errno, ")"))});
    }
  }
  if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR) {
    return Check("fi_cq_read", static_cast<int>(count));
  }
  return std::span<const Completion>(completions_);
}

std::string Endpoint::TakeComplaint() {
  std::string complaint;
  for (fi_eq_err_entry error{}; events_ && fi_eq_readerr(events_.get(), &error, 0) > 0;
       error = {}) {
    complaint = device_.library.Explain("libfabric", error.err);
  }
  return complaint;
}

bool Endpoint::AwaitWork(std::chrono::nanoseconds limit, int wake_fd) {
  fid* queue = &queue_->fid;
  if (fi_trywait(fabric_.get(), &queue, 1) != FI_SUCCESS) return true;
  std::array<pollfd, 2> watched = {{{wait_fd_, POLLIN, 0}, {wake_fd, POLLIN, 0}}};
  const timespec time{limit.count() / std::nano::den, limit.count() % std::nano::den};
  return ppoll(watched.data(), watched.size(), &time, nullptr) > 0 && watched[0].revents != 0;
}

}  // namespace hvd::fabric
