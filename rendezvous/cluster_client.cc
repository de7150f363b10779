#include "rendezvous/cluster_client.h"

#include "absl/strings/str_cat.h"
#include "platform/status_macros.h"
#include "proto/cluster.grpc.pb.h"
#include "proto/types.h"
#include "rendezvous/channel.h"

namespace hvd {
namespace {

using Stub = wire::Cluster::Stub;

constexpr auto kCallTimeout = std::chrono::seconds(10);

template <typename Request, typename Reply>
absl::StatusOr<Reply> Call(const std::string& target, const std::shared_ptr<grpc::Channel>& channel,
                           grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                        Reply*),
                           Request request) {
  request.mutable_release()->set_protocol(kRpcVersion);
  request.mutable_release()->set_version(kVersion);
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallTimeout);
  Reply reply;
  const grpc::Status status = (*wire::Cluster::NewStub(channel).*method)(&context, request, &reply);
  if (status.ok()) return reply;
  const bool unreached =
      status.error_code() == grpc::UNAVAILABLE || status.error_code() == grpc::DEADLINE_EXCEEDED;
  return absl::Status(
      static_cast<absl::StatusCode>(status.error_code()),
      absl::StrCat("the rendezvous at ", target,
                   unreached ? " is down, or its certificate and this host's are not from the same "
                               "run of `hvdctl certificates`: "
                             : " refused: ",
                   status.error_message()));
}

}  // namespace

ClusterClient::ClusterClient(std::string target, const std::string& credentials)
    : target_(std::move(target)), channel_(rendezvous::OpenChannel(target_, credentials)) {}

absl::Status ClusterClient::Register(const NodeEntry& node) const {
  wire::Node request;
  request.set_name(node.name);
  request.set_slots(node.slots);
  request.set_jobs(node.jobs);
  return Call(target_, channel_, &Stub::Register, request).status();
}

absl::Status ClusterClient::OpenJob(uint32_t uid, const std::string& job,
                                    const std::string& token) const {
  wire::JobOpening request;
  request.set_uid(uid);
  request.set_job(job);
  request.set_token(token);
  return Call(target_, channel_, &Stub::OpenJob, request).status();
}

absl::StatusOr<std::vector<NodeEntry>> ClusterClient::ListNodes() const {
  HVD_ASSIGN_OR_RETURN(const wire::NodeList list,
                       Call(target_, channel_, &Stub::ListNodes, wire::NodeQuery()));
  std::vector<NodeEntry> nodes;
  for (const wire::Node& node : list.nodes()) {
    nodes.push_back({node.name(), node.slots(), node.jobs()});
  }
  return nodes;
}

}  // namespace hvd
