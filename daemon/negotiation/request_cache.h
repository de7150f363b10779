// A request that has crossed a link once crosses it again as a small number. The sender says which
// slot each new request takes, so the two ends need agree on nothing else.
#ifndef HVD_DAEMON_NEGOTIATION_REQUEST_CACHE_H_
#define HVD_DAEMON_NEGOTIATION_REQUEST_CACHE_H_

#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/request.h"

namespace hvd {

inline constexpr int kMaxCachedRequests = 1 << 16;

// A known request is coded as slot + 1. A new one is coded as -(slot + 1) and then the whole
// request, or as 0 and then the whole request if it is not to be cached.
class SentRequests {
 public:
  explicit SentRequests(int capacity) : capacity_(std::min(capacity, kMaxCachedRequests)) {}

  void Write(auto& writer, const RequestPtr& request) {
    if (!request->recurs || capacity_ == 0) return writer(0, *request);
    auto found = slot_of_.find(KeyOf(*request));
    if (found != slot_of_.end() && slots_[found->second]->signature == request->signature) {
      return writer(found->second + 1);
    }
    const int slot =
        found != slot_of_.end() ? found->second : static_cast<int>(taken_++ % capacity_);
    if (slot == slots_.size()) slots_.emplace_back();
    if (slots_[slot]) slot_of_.erase(KeyOf(*slots_[slot]));
    slots_[slot] = request;
    slot_of_[KeyOf(*request)] = slot;
    writer(-slot - 1, *request);
  }

 private:
  using Key = std::pair<int, absl::string_view>;  // Views the request in the slot.
  static Key KeyOf(const Request& request) { return {request.set, request.name}; }

  const int capacity_;
  std::vector<RequestPtr> slots_;
  absl::flat_hash_map<Key, int> slot_of_;
  uint64_t taken_ = 0;
};

class ReceivedRequests {
 public:
  void Read(auto& reader, RequestPtr& request) {
    int code = 0;
    reader(code);
    if (code > 0) {
      if (code > std::ssize(slots_)) return reader.Fail();
      request = slots_[code - 1];
      return;
    }
    if (code < -std::min<int64_t>(std::ssize(slots_) + 1, kMaxCachedRequests)) return reader.Fail();
    auto fresh = std::make_shared<Request>();
    reader(*fresh);
    request = std::move(fresh);
    if (code == 0) return;
    if (-code > std::ssize(slots_)) slots_.emplace_back();
    slots_[-code - 1] = request;
  }

 private:
  std::vector<RequestPtr> slots_;
};

}  // namespace hvd

#endif  // HVD_DAEMON_NEGOTIATION_REQUEST_CACHE_H_
