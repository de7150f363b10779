#ifndef HVD_DAEMON_POST_POST_RELAY_H_
#define HVD_DAEMON_POST_POST_RELAY_H_

#include <array>
#include <functional>
#include <vector>

#include "daemon/negotiation/host_tree.h"
#include "proto/post.h"

namespace hvd {

// Passes the ranks' mail along the tree of agents, by the shortest way. At the root it also puts
// shipments into one order. Pure, apart from its callbacks. It trusts nothing that it is given: an
// error says what was wrong with the mail.
class PostRelay {
 public:
  struct Context {
    const HostTree& tree;
    int host;
    std::function<void(int neighbour, Mail mail)> send;
    // `summons` says that the rank must read the mail even if it has nothing in flight.
    std::function<void(int local_rank, Mail mail, bool summons)> deliver;
    // Any two hosts are given the shipments between them in the same order.
    std::function<void(const Shipment& shipment, int local_rank, int other_host)> ship;
  };

  explicit PostRelay(Context context);

  absl::Status FromRank(int rank, Mail mail);
  absl::Status FromNeighbour(int neighbour, Mail mail);

  // A dock carries one shipment at a time. This choice puts the two directions between two hosts,
  // and the successive hops of a pipeline, at different docks.
  static int DockFor(int from_host, int to_host);

 private:
  // `source` is the neighbour that has sent the mail, or this host for one of its ranks.
  absl::Status Route(int source, Mail mail);
  void Forward(Mail mail, const Envelope& envelope);
  int HostOf(int rank) const { return context_.tree.host_of_rank()[rank]; }
  // The neighbour on the way to that host, or this host for itself.
  int NextHop(int host) const;

  const Context context_;
  const int parent_;
  const std::vector<HostTree::Branch> children_;
  const std::vector<int> local_ranks_;
  // By dock, then inbound and outbound: the steps that earlier shipments have taken.
  std::array<std::array<uint64_t, 2>, kDocks> steps_booked_{};
};

}  // namespace hvd

#endif  // HVD_DAEMON_POST_POST_RELAY_H_
