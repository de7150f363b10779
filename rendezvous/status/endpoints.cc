#include "rendezvous/status/endpoints.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>

#include <thread>

#include "platform/event_loop.h"
#include "platform/settings.h"
#include "platform/status_macros.h"

namespace hvd {
namespace {

constexpr int kRequestSeconds = 10;
constexpr int kMaxRequestBytes = 16 << 10;

class Servers final : public Endpoints {
 public:
  ~Servers() override {
    if (metrics_thread_.joinable()) {
      RaiseSignal(stop_.get());
      metrics_thread_.join();
    }
    if (health_ != nullptr) health_->Shutdown(std::chrono::system_clock::now());
    if (queue_ != nullptr) queue_->Shutdown();
    if (health_thread_.joinable()) health_thread_.join();
  }

  absl::Status ServeHealth(Endpoint where) {
    if (where.host.empty()) where.host = "::";
    grpc::EnableDefaultHealthCheckService(true);
    grpc::ServerBuilder builder;
    builder.AddListeningPort(where.ToString(), grpc::InsecureServerCredentials());
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    queue_ = builder.AddCompletionQueue();
    health_ = builder.BuildAndStart();
    // gRPC does a server's input and output on whichever thread waits for its queue.
    health_thread_ = std::thread([this] {
      void* tag = nullptr;
      for (bool ok = false; queue_->Next(&tag, &ok);) {
      }
    });
    if (health_ != nullptr) return absl::OkStatus();
    return absl::UnavailableError("can't answer health checks on " + where.ToString());
  }

  absl::Status ServeMetrics(const Endpoint& where, std::function<std::string()> metrics) {
    metrics_ = std::move(metrics);
    base_.reset(event_base_new());
    http_.reset(evhttp_new(base_.get()));
    evhttp_set_timeout(http_.get(), kRequestSeconds);
    evhttp_set_max_headers_size(http_.get(), kMaxRequestBytes);
    evhttp_set_max_body_size(http_.get(), kMaxRequestBytes);
    evhttp_set_cb(http_.get(), "/metrics", &Answer, this);
    const std::string host = where.host.empty() ? "0.0.0.0" : where.host;
    if (evhttp_bind_socket(http_.get(), host.c_str(), where.port) != 0) {
      return SystemError("can't serve metrics on " + where.ToString());
    }
    stop_ = MakeSignal();
    const auto stop = [](int, int16_t, void* base) {
      event_base_loopbreak(static_cast<event_base*>(base));
    };
    event_base_once(base_.get(), stop_.get(), EV_READ, stop, base_.get(), nullptr);
    metrics_thread_ = std::thread([this] { event_base_dispatch(base_.get()); });
    return absl::OkStatus();
  }

 private:
  static void Answer(evhttp_request* request, void* self) {
    const std::string text = static_cast<Servers*>(self)->metrics_();
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    evbuffer_add(evhttp_request_get_output_buffer(request), text.data(), text.size());
    evhttp_send_reply(request, HTTP_OK, "OK", nullptr);
  }

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> health_;
  std::thread health_thread_;

  std::function<std::string()> metrics_;
  Fd stop_;
  std::unique_ptr<event_base, decltype(&event_base_free)> base_{nullptr, event_base_free};
  std::unique_ptr<evhttp, decltype(&evhttp_free)> http_{nullptr, evhttp_free};
  std::thread metrics_thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoints>> Endpoints::Open(const std::string& health_address,
                                                           const std::string& metrics_address,
                                                           std::function<std::string()> metrics) {
  auto servers = std::make_unique<Servers>();
  if (!health_address.empty()) {
    HVD_ASSIGN_OR_RETURN(const Endpoint where, Endpoint::Parse(health_address, 0));
    HVD_RETURN_IF_ERROR(servers->ServeHealth(where));
  }
  if (!metrics_address.empty()) {
    HVD_ASSIGN_OR_RETURN(const Endpoint where, Endpoint::Parse(metrics_address, 0));
    HVD_RETURN_IF_ERROR(servers->ServeMetrics(where, std::move(metrics)));
  }
  return servers;
}

}  // namespace hvd
