// hvd-oneccl: carries out one agent's oneCCL calls. backend.h says why it is a process.
#include <poll.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <oneapi/ccl.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "backends/oneccl/protocol.h"
#include "platform/local_socket.h"
#include "platform/shared_memory.h"

namespace hvd::oneccl {
namespace {

// Without the agent there is nothing left to do, and oneCCL's own clean-up could wait for ever.
void Tell(const Fd& agent, const std::string& bytes) {
  if (!SendPacket(agent, bytes).ok()) _exit(0);
}

Packet Hear(const Fd& agent) {
  absl::StatusOr<Packet> packet = ReceivePacket(agent);
  if (!packet.ok()) _exit(0);
  return *std::move(packet);
}

// Replaces oneCCL's own store, which would open a port that asks for no secret.
class AgentStore final : public ccl::kvs_interface {
 public:
  AgentStore(const Fd& agent, int id) : agent_(agent), id_(id) {}

  std::vector<char> get(const ccl::string_class& key) override {
    // Rank 0 begins by asking for a counter that nobody has set. Our store would wait for it.
    if (!has_set_) return {};
    Tell(agent_, kGet + std::string(key.c_str()));
    const std::string answer = Hear(agent_).bytes;
    return {answer.begin() + 1, answer.end()};
  }
  void set(const ccl::string_class& key, const std::vector<char>& data) override {
    has_set_ = true;
    Tell(agent_, kSet + std::string(key.c_str()) + '\0' + std::string(data.begin(), data.end()));
  }
  int get_id() override { return id_; }

 private:
  const Fd& agent_;
  int id_;
  bool has_set_ = false;
};

ccl::datatype TypeOf(DType dtype) {
  return dtype == DType::kFloat32 ? ccl::datatype::float32 : ccl::datatype::float64;
}

class Worker {
 public:
  explicit Worker(const Fd& agent) : agent_(agent) {}

  void Obey(const Packet& packet) {
    Command command;
    std::memcpy(&command, packet.bytes.data(), sizeof(command));
    if (!packet.fds.empty()) {
      auto segment = SharedMemory::Map(packet.fds[0], command.segment_bytes);
      if (!segment.ok()) throw std::runtime_error(std::string(segment.status().message()));
      segment_ = *std::move(segment);
    }
    if (command.verb == Verb::kOpen) {
      ccl::init();
      groups_.emplace(command.group, ccl::create_communicator(
                                         command.sites, command.position,
                                         std::make_shared<AgentStore>(agent_, command.group)));
    } else if (command.verb == Verb::kClose) {
      groups_.erase(command.group);
    } else {
      Start(command, groups_.at(command.group)).wait();
    }
  }

 private:
  ccl::event Start(const Command& command, const ccl::communicator& group) {
    constexpr auto kBytes = ccl::datatype::uint8;
    void* const data = segment_->data() + DataOffset(command.sites);
    if (command.verb == Verb::kSum) {
      return ccl::allreduce(data, data, command.count, TypeOf(command.dtype), ccl::reduction::sum,
                            group);
    }
    if (command.verb == Verb::kBroadcast) {
      return ccl::broadcast(data, command.count, kBytes, command.position, group);
    }
    const auto* sizes = reinterpret_cast<const int64_t*>(segment_->data());
    sent_.assign(sizes, sizes + command.sites);
    received_.assign(sizes + command.sites, sizes + 2 * int64_t{command.sites});
    void* const results = segment_->data() + command.results_at;
    if (command.verb == Verb::kAllgather) {
      return ccl::allgatherv(data, received_[group.rank()], results, received_, kBytes, group);
    }
    return ccl::alltoallv(data, sent_, results, received_, kBytes, group);
  }

  const Fd& agent_;
  std::shared_ptr<SharedMemory> segment_;
  std::map<int, ccl::communicator> groups_;
  std::vector<size_t> sent_, received_;
};

[[noreturn]] void Serve() {
  const Fd agent(STDIN_FILENO);
  std::thread([] {
    pollfd hang_up{STDIN_FILENO, POLLRDHUP, 0};
    TEMP_FAILURE_RETRY(poll(&hang_up, 1, -1));
    _exit(0);
  }).detach();
  Worker worker(agent);
  for (;;) {
    try {
      worker.Obey(Hear(agent));
      Tell(agent, {kDone});
    } catch (const std::exception& error) {
      Tell(agent, kFailed + std::string(error.what()));
    }
  }
}

}  // namespace
}  // namespace hvd::oneccl

int main() {
  closefrom(STDERR_FILENO + 1);  // The agent's connections must end with the agent.
  hvd::oneccl::Serve();
}
