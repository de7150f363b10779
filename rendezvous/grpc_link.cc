#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "platform/crypto.h"
#include "proto/rendezvous.grpc.pb.h"
#include "proto/types.h"
#include "rendezvous/channel.h"
#include "rendezvous/link.h"
#include "rendezvous/wire.h"

namespace hvd::rendezvous {
namespace {

constexpr auto kFlushTimeout = std::chrono::milliseconds(500);

// The reader thread opens and ends the call. The writer thread sends requests and heartbeats, and
// notices timeouts.
class GrpcLink final : public Link {
 public:
  GrpcLink(RendezvousOptions options, LinkEvents events)
      : options_(std::move(options)),
        events_(std::move(events)),
        stub_(wire::Rendezvous::NewStub(OpenChannel(options_.target, options_.credentials))) {
    // With a wrong key, gRPC would try again and again. A rank has seen the rendezvous listen.
    context_.set_wait_for_ready(!options_.keyed_by_token);
    writer_ = std::thread([this] { Write(); });
    reader_ = std::thread([this] { Read(); });
  }

  ~GrpcLink() override {
    Send(Goodbye{});
    {
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, kFlushTimeout, [&] { return over_; });
    }
    context_.TryCancel();
    reader_.join();
  }

  void Send(Request request) override {
    const std::lock_guard lock(mutex_);
    if (over_) return;
    if (const auto* arrive = std::get_if<Arrive>(&request)) waiting_.insert(arrive->worker);
    if (const auto* depart = std::get_if<Depart>(&request)) waiting_.erase(depart->worker);
    queue_.push_back(std::move(request));
    changed_.notify_all();
  }

 private:
  void Read() {
    stream_ = stub_->Join(&context_);
    wire::Notice message;
    const bool welcomed = Handshake();
    while (stream_->Read(&message)) {
      std::optional<Notice> notice = Decode(message);
      if (!welcomed || !notice) continue;
      Note(*notice);
      events_.on_notice(*std::move(notice));
    }
    {
      const std::lock_guard lock(mutex_);
      over_ = true;
      changed_.notify_all();
    }
    writer_.join();
    events_.on_lost(Explain(stream_->Finish()));
  }

  bool Handshake() {
    wire::Notice notice;
    if (!stream_->Read(&notice)) return false;
    wire::Request request;
    wire::Request::Hello& hello = *request.mutable_hello();
    hello.set_protocol(kRpcVersion);
    hello.set_agent_protocol(kProtocolVersion);
    hello.set_version(kVersion);
    hello.set_job(options_.job);
    hello.set_proof(Prove(options_.token, AgentClaim(notice.challenge())));
    hello.set_nonce(RandomHex(16));
    hello.set_subset(options_.subset);
    hello.set_host(options_.host);
    hello.set_address(options_.address);
    hello.set_port(options_.port);
    hello.set_takes_excerpts(true);
    if (!stream_->Write(request) || !stream_->Read(&notice)) return false;
    const std::lock_guard lock(mutex_);
    welcomed_ = IsProof(notice.welcome(), options_.token, ServerClaim(hello.nonce()));
    if (!welcomed_) GiveUp("does not know the job's token");
    changed_.notify_all();
    return welcomed_;
  }

  void Note(const Notice& notice) {
    const std::lock_guard lock(mutex_);
    silent_beats_ = 0;
    if (const auto* refused = std::get_if<Refused>(&notice)) waiting_.erase(refused->worker);
    if (const auto* formed = std::get_if<Formed>(&notice)) {
      for (const Host& host : formed->generation->hosts) {
        for (const int64_t worker : host.workers) waiting_.erase(worker);
      }
    }
  }

  void Write() {
    std::unique_lock lock(mutex_);
    while (true) {
      const bool woken = changed_.wait_for(lock, kHeartbeatPeriod,
                                           [&] { return over_ || (welcomed_ && !queue_.empty()); });
      if (over_) return;
      // Silence matters only to those who wait: a job whose connections are open goes on.
      if (!woken && ++silent_beats_ * kHeartbeatPeriod >= timeout() &&
          (!welcomed_ || !waiting_.empty())) {
        GiveUp(absl::StrCat("did not answer within ", timeout().count(), " s"));
      }
      if (!welcomed_) continue;
      wire::Request message;
      Encode(woken ? queue_.front() : Heartbeat{}, message);
      if (woken) queue_.pop_front();
      lock.unlock();
      if (!stream_->Write(message)) return;
      if (message.has_goodbye()) {
        stream_->WritesDone();
        return;
      }
      lock.lock();
    }
  }

  // At least two beats, so that the first beat has time to be answered.
  std::chrono::seconds timeout() const {
    return std::max(std::chrono::seconds(options_.connect_timeout_seconds), 2 * kHeartbeatPeriod);
  }

  void GiveUp(const std::string& complaint) {
    complaint_ = complaint;
    context_.TryCancel();
  }

  absl::Status Explain(const grpc::Status& status) const {
    const std::string subject = "the rendezvous at " + options_.target + " ";
    if (!complaint_.empty()) return absl::UnavailableError(subject + complaint_);
    if (options_.keyed_by_token && !welcomed_ && status.error_code() == grpc::UNAVAILABLE) {
      return absl::UnavailableError(absl::StrCat(
          subject, "did not take an encrypted connection from host ", options_.host,
          ". Unless it is gone, HVD_JOB_TOKEN, ~/.hvd/key or the version of hvd differs between "
          "the hosts: ",
          status.error_message()));
    }
    if (welcomed_ || status.ok() || status.error_code() == grpc::UNAVAILABLE) {
      return absl::UnavailableError(subject + "is gone: " + status.error_message());
    }
    return {static_cast<absl::StatusCode>(status.error_code()),
            subject + "refused host " + options_.host + ": " + status.error_message()};
  }

  const RendezvousOptions options_;
  const LinkEvents events_;
  const std::unique_ptr<wire::Rendezvous::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<wire::Request, wire::Notice>> stream_;
  std::thread writer_;
  std::thread reader_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  std::deque<Request> queue_;
  std::set<int64_t> waiting_;
  int silent_beats_ = 0;
  bool welcomed_ = false;
  bool over_ = false;
  std::string complaint_;
};

}  // namespace

std::unique_ptr<Link> OpenGrpcLink(const RendezvousOptions& options, LinkEvents events) {
  return std::make_unique<GrpcLink>(options, std::move(events));
}

}  // namespace hvd::rendezvous
