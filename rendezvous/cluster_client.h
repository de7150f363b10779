// Calls to a standing rendezvous. Thread-safe; each blocks for a few seconds at most.
#ifndef HVD_RENDEZVOUS_CLUSTER_CLIENT_H_
#define HVD_RENDEZVOUS_CLUSTER_CLIENT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace grpc {
class Channel;
}

namespace hvd {

inline constexpr int kClusterPort = 7447;

struct NodeEntry {
  std::string name;
  int slots = 0;
  int jobs = 0;
};

// A client whose call has failed may go on failing for a moment, but a new client connects at once.
class ClusterClient {
 public:
  ClusterClient(std::string target, const std::string& credentials);

  absl::Status Register(const NodeEntry& node) const;
  absl::Status OpenJob(uint32_t uid, const std::string& job, const std::string& token) const;
  absl::StatusOr<std::vector<NodeEntry>> ListNodes() const;

 private:
  std::string target_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace hvd

#endif  // HVD_RENDEZVOUS_CLUSTER_CLIENT_H_
