// The store that torchrun serves for PyTorch's init_process_group(). Its protocol changes with
// PyTorch's version, so the job's own PyTorch serves it. That takes seconds to load, which most
// jobs have no use for: the port is open from the start, and the server starts with the first
// connection.
#ifndef HVD_LAUNCHER_SUPERVISOR_TORCH_STORE_H_
#define HVD_LAUNCHER_SUPERVISOR_TORCH_STORE_H_

#include <optional>

#include "launcher/supervisor/outputs.h"
#include "launcher/supervisor/supervisor.h"
#include "platform/tcp.h"

namespace hvd::launcher {

class TorchStore {
 public:
  TorchStore(EventLoop& loop, const Site& site, Outputs& outputs)
      : loop_(loop), site_(site), outputs_(outputs) {}

  // Returns the port. `address` is the one at which the ranks will look for this host.
  absl::StatusOr<int> Listen(const std::string& address);
  // 0 while no server runs.
  pid_t pid() const { return pid_; }
  void OnExit(int wait_status);
  void Close();

 private:
  absl::Status StartServer();
  void Complain(absl::string_view what) const;

  EventLoop& loop_;
  const Site& site_;
  Outputs& outputs_;
  std::string address_;  // At which the server reaches itself.
  TcpListener listener_;
  std::optional<EventLoop::Watch> watch_;
  pid_t pid_ = 0;
};

}  // namespace hvd::launcher

#endif  // HVD_LAUNCHER_SUPERVISOR_TORCH_STORE_H_
