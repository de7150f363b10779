#ifndef HVD_DAEMON_TREE_NEIGHBOURS_H_
#define HVD_DAEMON_TREE_NEIGHBOURS_H_

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/negotiation/negotiator.h"
#include "daemon/negotiation/symptoms.h"
#include "daemon/tree/tree_link.h"

namespace hvd {

// One agent's links to its parent and its children, for one generation. It passes what they send to
// the negotiator, and turns a broken link into a failure. For the event loop's thread.
class Neighbours {
 public:
  struct Context {
    EventLoop& loop;
    Negotiator& negotiator;
    Symptoms& symptoms;
    const HostTree& tree;
    const NegotiationOptions& options;
    int host;
    std::string secret;  // Known only to this generation's agents.
    std::function<void(int host, TimelineMessage)> on_timeline;
    std::function<void(int host, Mail)> on_mail;
  };

  explicit Neighbours(Context context) : context_(std::move(context)) {}

  // Connects to the parent, and gets ready for the children. With a key, it speaks TLS.
  void Open(const Generation& generation, int cache_capacity, const std::optional<TlsKey>& key);
  // Takes a child's connection, if the greeting proves that it is one.
  void Adopt(const Greeting& greeting, TreeSocket socket);

  bool empty() const { return links_.empty(); }
  void Send(int host, const Message& message) { links_.at(host).Send(message); }
  void SendToAll(const Message& message);
  void Flush();
  // Tells `symptoms` which links work and which have gone silent.
  void Testify() const;

 private:
  void Receive(int host, Message message);
  void OnBroken(int host, TreeLink::Breakage how, std::string details = "");
  Connection ConnectionTo(int host, bool works) const;

  const Context context_;
  std::map<int, TreeLink> links_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_TREE_NEIGHBOURS_H_
