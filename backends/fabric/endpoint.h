// One of libfabric's reliable datagram endpoints, for tagged messages.
#ifndef HVD_BACKENDS_FABRIC_ENDPOINT_H_
#define HVD_BACKENDS_FABRIC_ENDPOINT_H_

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/fabric/device.h"

namespace hvd::fabric {

// What is posted. The provider may use it and its data until it completes, or the endpoint closes.
struct Operation {
  fi_context2 scratch{};  // For the provider. It must come first.
  std::span<std::byte> data;
  uint64_t tag = 0;
};

struct Completion {
  // After an error, this may be null or one of the provider's own.
  Operation* operation = nullptr;
  size_t received_bytes = 0;
  uint64_t received_tag = 0;
  absl::Status status;
};

// One thread at a time may use it. Most providers move data only within Poll().
class Endpoint {
 public:
  static absl::StatusOr<std::unique_ptr<Endpoint>> Open(Device device, int peers,
                                                        bool use_wait_object);

  const Device& device() const { return device_; }
  const std::string& address() const { return address_; }
  int tag_bits() const;
  size_t largest_message() const { return device_.info->ep_attr->max_msg_size; }
  // How many sends can be in flight, and as many receives.
  size_t slots() const;
  bool has_wait_object() const { return wait_fd_ >= 0; }

  absl::StatusOr<fi_addr_t> AddPeer(const std::string& address);
  // Send() and Receive() return false if the provider is busy or still connecting.
  absl::StatusOr<bool> Send(Operation& operation, fi_addr_t peer, uint64_t flags = 0);
  absl::StatusOr<bool> Receive(Operation& operation, uint64_t ignored_tag_bits = 0);
  // The result is valid until the next call. An error concerns the whole endpoint.
  absl::StatusOr<std::span<const Completion>> Poll();
  // The latest error that the provider has reported apart from any operation, or "".
  std::string TakeComplaint();
  // Returns when Poll() may have work, `wake_fd` is readable, or the time is over. True means the
  // first. Needs a wait object.
  bool AwaitWork(std::chrono::nanoseconds limit, int wake_fd);

 private:
  struct Closer {
    void operator()(auto* object) const { fi_close(&object->fid); }
  };
  template <typename T>
  using Owned = std::unique_ptr<T, Closer>;

  explicit Endpoint(Device device) : device_(std::move(device)) {}

  absl::Status OpenParts(int peers, bool use_wait_object);
  absl::Status OpenCompletionQueue(bool use_wait_object);
  absl::Status Check(const char* call, int result) const;
  absl::StatusOr<bool> Posted(const char* call, ssize_t result) const;

  const Device device_;
  // Closed from last to first. Closing `endpoint_` discards what is in flight.
  Owned<fid_fabric> fabric_;
  Owned<fid_eq> events_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> queue_;
  Owned<fid_ep> endpoint_;
  int wait_fd_ = -1;  // Belongs to `queue_`.
  std::string address_;
  std::vector<Completion> completions_;
};

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_ENDPOINT_H_
