#ifndef HVD_RENDEZVOUS_KEY_TABLE_H_
#define HVD_RENDEZVOUS_KEY_TABLE_H_

#include <cstdint>
#include <map>
#include <string>

#include "rendezvous/messages.h"

namespace hvd::rendezvous {

// The key-value store of the live generation. Reads from any other generation get an error.
class KeyTable {
 public:
  void Open(int64_t generation, Actions& out);
  void Close(const std::string& cause, Actions& out);
  void Set(const SetKey& set, Actions& out);
  // Answers now, or once the key is set or the table closes.
  void Get(AgentId agent, const GetKey& get, Actions& out);

 private:
  int64_t generation_ = 0;
  size_t bytes_ = 0;
  absl::Status state_ = absl::AbortedError("no generation has begun");
  std::map<std::string, std::string> values_;
  std::multimap<std::string, AgentId> readers_;
};

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_KEY_TABLE_H_
