#include "daemon/tree/peer_names.h"

#include "daemon/negotiation/messages.h"

namespace hvd {

void PeerNames::With(int host, Use use) {
  if (tree_.knows_name(host)) return use(tree_.names()[host]);
  if (const auto found = learned_.find(host); found != learned_.end()) return use(found->second);
  const auto [question, is_new] = open_.try_emplace(host);
  question->second.uses.push_back(std::move(use));
  if (is_new) ask_(host);
}

void PeerNames::Learn(int host, const std::string& name) {
  learned_[host] = name;
  Answer(host, name);
}

void PeerNames::Tick() {
  constexpr int kPatienceTicks = std::chrono::seconds(1) / kTick;
  std::vector<int> overdue;
  for (auto& [host, question] : open_) {
    if (++question.ticks > kPatienceTicks) overdue.push_back(host);
  }
  for (const int host : overdue) Answer(host, tree_.names()[host]);
}

void PeerNames::Answer(int host, const std::string& name) {
  const auto question = open_.extract(host);
  if (!question) return;
  for (const Use& use : question.mapped().uses) use(name);
}

}  // namespace hvd
