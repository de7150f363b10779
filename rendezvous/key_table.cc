#include "rendezvous/key_table.h"

namespace hvd::rendezvous {
namespace {

constexpr char kOver[] = "the generation is over";
// Far above real use. A standing rendezvous has other jobs to serve.
constexpr size_t kMaxBytes = size_t{1} << 30;

}  // namespace

void KeyTable::Open(int64_t generation, Actions& out) {
  Close(kOver, out);
  generation_ = generation;
  state_ = absl::OkStatus();
}

void KeyTable::Close(const std::string& cause, Actions& out) {
  state_ = absl::AbortedError(cause);
  for (const auto& [key, agent] : readers_) {
    out.letters.push_back({agent, Value{generation_, key, state_}});
  }
  readers_.clear();
  values_.clear();
  bytes_ = 0;
}

void KeyTable::Set(const SetKey& set, Actions& out) {
  if (set.generation != generation_ || !state_.ok()) return;
  const auto [entry, is_new] = values_.try_emplace(set.key);
  bytes_ += (is_new ? set.key.size() : 0) + set.value.size() - entry->second.size();
  if (bytes_ > kMaxBytes) return Close("the job has stored over 1 GiB in the rendezvous", out);
  entry->second = set.value;
  const auto [first, last] = readers_.equal_range(set.key);
  for (auto reader = first; reader != last; ++reader) {
    out.letters.push_back({reader->second, Value{generation_, set.key, set.value}});
  }
  readers_.erase(first, last);
}

void KeyTable::Get(AgentId agent, const GetKey& get, Actions& out) {
  const absl::Status state = get.generation == generation_ ? state_ : absl::AbortedError(kOver);
  if (!state.ok()) {
    out.letters.push_back({agent, Value{get.generation, get.key, state}});
  } else if (const auto found = values_.find(get.key); found != values_.end()) {
    out.letters.push_back({agent, Value{get.generation, get.key, found->second}});
  } else {
    readers_.emplace(get.key, agent);
  }
}

}  // namespace hvd::rendezvous
