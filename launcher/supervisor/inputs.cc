#include "launcher/supervisor/inputs.h"

#include <fcntl.h>

#include "absl/strings/numbers.h"
#include "launcher/system/child.h"
#include "platform/local_socket.h"
#include "platform/status_macros.h"

namespace hvd::launcher {

absl::Status Inputs::ListenForDebuggers(const std::string& name) {
  HVD_ASSIGN_OR_RETURN(listener_, ListenLocal(name));
  fcntl(listener_.get(), F_SETFL, O_NONBLOCK);
  listener_watch_.emplace(loop_, listener_.get(), [this] { Accept(); });
  return absl::OkStatus();
}

absl::StatusOr<Fd> Inputs::OpenStandardInput(int64_t worker) {
  HVD_ASSIGN_OR_RETURN(Pipe ends, MakePipe());
  fcntl(ends.reader.get(), F_SETFL, 0);
  fcntl(ends.writer.get(), F_SETFL, O_NONBLOCK);
  chosen_worker_ = worker;
  pipe_ = std::move(ends.writer);
  Ask(worker, 0, Request::TEXT);
  return std::move(ends.reader);
}

void Inputs::Deliver(const wire::Order::Input& input) {
  if (const auto found = debuggers_.find(input.reader().debugger()); found != debuggers_.end()) {
    SendPacket(found->second.socket, ">" + input.text()).IgnoreError();  // Hear() notices its end.
  } else if (input.reader().debugger() == 0 && pipe_.valid()) {
    if (input.text().empty()) return pipe_.Close();
    unwritten_ = input.text();
    room_watch_.emplace(loop_, pipe_.get(), [this] { Feed(); });
    room_watch_->WantWritable(true);
  }
}

void Inputs::Feed() {
  const ssize_t length = write(pipe_.get(), unwritten_.data(), unwritten_.size());
  if (length < 0 && errno == EAGAIN) return;
  if (length >= 0 && !unwritten_.erase(0, length).empty()) return;
  room_watch_.reset();
  length < 0 ? pipe_.Close() : Ask(chosen_worker_, 0, Request::TEXT);
}

void Inputs::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid() || !TrustedPeer(socket).ok()) return;
  const int64_t number = ++debuggers_so_far_;
  Debugger& debugger = debuggers_[number];
  debugger.socket = std::move(socket);
  debugger.watch.emplace(loop_, debugger.socket.get(), [this, number] { Hear(number); });
}

void Inputs::Hear(int64_t number) {
  Debugger& debugger = debuggers_.at(number);
  const absl::StatusOr<Packet> packet = ReceivePacket(debugger.socket);
  if (packet.ok() && debugger.worker) return Ask(*debugger.worker, number, Request::TEXT);
  if (int64_t worker = 0; packet.ok() && absl::SimpleAtoi(packet->bytes, &worker)) {
    debugger.worker = worker;
    return Ask(worker, number, Request::TURN);
  }
  if (debugger.worker) Ask(*debugger.worker, number, Request::DONE);
  debuggers_.erase(number);
}

void Inputs::Ask(int64_t worker, int64_t debugger, Request::Wish wish) const {
  Request request;
  request.mutable_reader()->set_worker(worker);
  request.mutable_reader()->set_debugger(debugger);
  request.set_wish(wish);
  send_(request);
}

}  // namespace hvd::launcher
