#ifndef HVD_DAEMON_TREE_PEER_NAMES_H_
#define HVD_DAEMON_TREE_PEER_NAMES_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/negotiation/host_tree.h"

namespace hvd {

// The names of the hosts with which this one exchanges bulk. Where the roster lacks one, it is
// asked for when the connection is made. That needs the rendezvous anyway, so the name is at hand
// when the connection breaks, even if the rendezvous is gone by then. For the event loop's thread.
class PeerNames {
 public:
  using Use = std::function<void(const std::string& name)>;

  // `ask` leads to a later call of Learn(), unless the rendezvous is gone.
  PeerNames(const HostTree& tree, std::function<void(int host)> ask)
      : tree_(tree), ask_(std::move(ask)) {}

  // Calls `use` at once if the name is known. Otherwise calls for one host keep their order, and
  // get the host's number if no answer comes within a second.
  void With(int host, Use use);
  void Learn(int host, const std::string& name);
  void Tick();

 private:
  struct Question {
    std::vector<Use> uses;
    int ticks = 0;
  };

  void Answer(int host, const std::string& name);

  const HostTree& tree_;
  const std::function<void(int)> ask_;
  std::map<int, std::string> learned_;
  std::map<int, Question> open_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_PEER_NAMES_H_
