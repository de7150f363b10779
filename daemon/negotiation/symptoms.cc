#include "daemon/negotiation/symptoms.h"

namespace hvd {
namespace {

// A connection that broke more recently than this may have been closed by a host that heard of the
// generation's end a moment sooner.
constexpr int64_t kLeastAgeOfEvidence = Symptoms::kGraceTicks / 2;
// A few working connections clear a host, and a job has as many as the square of its hosts.
constexpr int kMostWorkingListed = 32;

}  // namespace

void Symptoms::Add(Failure symptom, int64_t tick) {
  if (first_) return;
  first_ = std::move(symptom);
  first_tick_ = tick;
}

std::optional<Failure> Symptoms::Due(int64_t tick) const {
  return tick - first_tick_ >= kGraceTicks ? first_ : std::nullopt;
}

void Symptoms::NoteConnection(const Connection& connection, int64_t tick) {
  History& history = connections_[{connection.peer, connection.opened_here}];
  history.worked |= connection.works;
  if (!connection.works && !history.broke_at) history.broke_at = tick;
}

std::vector<Connection> Symptoms::Evidence(int64_t tick, const std::string& accused) const {
  std::vector<Connection> evidence;
  int working = 0;
  for (const auto& [key, history] : connections_) {
    const auto& [peer, opened_here] = key;
    if (history.broke_at && (peer == accused || tick - *history.broke_at >= kLeastAgeOfEvidence)) {
      evidence.push_back({peer, opened_here, false});
    } else if (history.worked && working++ < kMostWorkingListed) {
      evidence.push_back({peer, opened_here, true});
    }
  }
  return evidence;
}

}  // namespace hvd
