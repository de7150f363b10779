// Notices a connection whose packets vanish. Heartbeats follow the agents' tree, so they miss a cut
// between two other hosts, and TCP itself would try for a quarter of an hour.
//
// TCP_USER_TIMEOUT would also end the connections of a job that a scheduler has suspended.
#ifndef HVD_BACKENDS_LINK_WATCH_H_
#define HVD_BACKENDS_LINK_WATCH_H_

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace hvd {

class LinkWatch {
 public:
  // `on_cut` is called at most once, on the watch's own thread.
  LinkWatch(std::chrono::milliseconds silence, std::function<void(int site)> on_cut);

  // Starts the clock for a new connection. Call it once the peer is known to be connecting too.
  void Connecting(int site);
  // Once for each socket to that site. It must stay open while the watch lasts.
  void Connected(int site, int socket);

 private:
  struct Link {
    std::vector<int> sockets;  // None while connecting.
    // Counted in the watch's own periods, so that a pause of this process does not count as
    // silence.
    std::chrono::milliseconds unanswered{0};
  };

  std::optional<int> AwaitCut(const std::stop_token& stop);

  const std::chrono::milliseconds silence_;
  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::map<int, Link> links_;  // Guarded by mutex_.
  std::jthread thread_;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_LINK_WATCH_H_
