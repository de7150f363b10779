#include "rendezvous/suspicions.h"

#include <algorithm>
#include <tuple>

namespace hvd::rendezvous {

void Suspicions::Hear(const std::string& host, const Report& report, Clock::duration age) {
  if (report.generation != generation_) {
    if (report.generation != generation_ + 1 || age >= kHealthyAge) *this = {};
    generation_ = report.generation;
    ++failures_;
  }
  // The first generation to fail may have connected before the fault began, so that its working
  // connections prove nothing. The later ones connect afresh.
  if (failures_ == 1 || !report.failure) return;

  for (const Connection& connection : report.connections) {
    const std::string& opener = connection.opened_here ? host : connection.peer;
    const std::string& acceptor = connection.opened_here ? connection.peer : host;
    Record& from = records_[opener];
    Record& to = records_[acceptor];
    if (connection.works) {
      from.has_opened = to.has_accepted = true;
      continue;
    }
    from.failed_to_open = to.failed_to_accept = true;
    from.cut_from.insert(acceptor);
    to.cut_from.insert(opener);
    from.generations.insert(generation_);
    to.generations.insert(generation_);
  }

  if (report.failure->IsAboutConnection()) return;
  for (const Suspect& suspect : report.failure->suspects) {
    records_[suspect.host].generations.insert(generation_);
  }
}

bool Suspicions::IsHopeless() const {
  return failures_ >= kFailuresWithoutSuspect && std::ranges::all_of(records_, [](const auto& it) {
           return it.second.generations.empty();
         });
}

std::optional<Failure> Suspicions::Verdict(const Generation& latest) const {
  const std::string* culprit = nullptr;
  std::tuple<size_t, size_t, bool> worst;
  for (const Host& host : latest.hosts) {
    const auto found = records_.find(host.name);
    if (found == records_.end() || found->second.generations.size() < kFailuresInARow - 1) continue;
    const Record& record = found->second;
    // Both ends of a single broken connection have it in common. An end that has played the same
    // part in a connection that works is less likely to be at fault.
    const bool lacks_alibi = (record.failed_to_open && !record.has_opened) ||
                             (record.failed_to_accept && !record.has_accepted);
    const std::tuple guilt{record.generations.size(), record.cut_from.size(), lacks_alibi};
    // Of hosts that tie, the one with the higher ranks goes, which spares rank 0.
    if (guilt < worst) continue;
    worst = guilt;
    culprit = &host.name;
  }
  if (culprit == nullptr) return std::nullopt;
  return Failure{.kind = Failure::Kind::kHostFailsRepeatedly,
                 .suspects = {{*culprit}},
                 .amount = static_cast<double>(failures_)};
}

}  // namespace hvd::rendezvous
