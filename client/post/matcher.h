#ifndef HVD_CLIENT_POST_MATCHER_H_
#define HVD_CLIENT_POST_MATCHER_H_

#include <deque>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/post/post_call.h"

namespace hvd {

// Pairs a rank's receives with the offers that it has got. Pure. Each newcomer takes the oldest of
// the other kind that fits, or else waits. A sender's offers arrive in order, so messages with one
// label never overtake each other between two ranks.
class Matcher {
 public:
  struct Arrival {
    int sender = 0;
    Offer offer;
  };
  struct Pairing {
    PostCallPtr receive;
    Arrival arrival;
  };

  std::optional<Pairing> Add(PostCallPtr receive);
  std::optional<Pairing> Add(Arrival arrival);
  // Returns whether the offer was still waiting.
  bool RemoveOffer(int sender, int64_t id);
  std::vector<PostCallPtr> RemoveReceives(absl::FunctionRef<bool(const PostCall&)> chosen);
  const std::deque<PostCallPtr>& receives() const { return receives_; }

 private:
  std::deque<PostCallPtr> receives_;
  std::deque<Arrival> arrivals_;
};

}  // namespace hvd

#endif  // HVD_CLIENT_POST_MATCHER_H_
