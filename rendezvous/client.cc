#include "rendezvous/client.h"

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "platform/crypto.h"
#include "rendezvous/link.h"
#include "rendezvous/membership.h"
#include "rendezvous/name_keys.h"

namespace hvd::rendezvous {
namespace {

// The rendezvous of a job that has one agent.
class LoneLink final : public Link {
 public:
  LoneLink(const RendezvousOptions& options, LinkEvents events) : events_(std::move(events)) {
    membership_.Connect(0, {.name = options.host, .address = options.address, .port = options.port},
                        Clock::now());
  }

  void Send(Request request) override {
    const std::lock_guard lock(mutex_);
    Actions actions;
    membership_.Handle(0, request, Clock::now(), actions);
    for (Actions::Letter& letter : actions.letters) events_.on_notice(std::move(letter.notice));
  }

 private:
  const LinkEvents events_;
  std::mutex mutex_;
  Membership membership_{Policy{}, RandomHex(16)};
};

// What a client shares with its stores, which may outlive it.
struct Shared {
  struct Reader {
    GetKey wanted;
    std::optional<absl::StatusOr<std::string>> answer;
  };

  void Send(Request request) {
    const std::lock_guard lock(link_mutex);
    if (link != nullptr) link->Send(std::move(request));
  }

  std::mutex link_mutex;  // Taken before `mutex`, never after.
  std::unique_ptr<Link> link;

  std::mutex mutex;  // Guards the rest, and each store's state.
  std::condition_variable changed;
  std::list<Reader> readers;
  std::deque<Notice> notices;
  absl::Status lost;
  bool closed = false;
};

class Store final : public KeyValueStore {
 public:
  Store(std::shared_ptr<Shared> shared, int64_t generation)
      : shared_(std::move(shared)), generation_(generation) {}

  absl::Status Set(const std::string& key, const std::string& value) override {
    {
      const std::lock_guard lock(shared_->mutex);
      if (!State().ok()) return State();
    }
    shared_->Send(SetKey{generation_, key, value});
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    std::unique_lock lock(shared_->mutex);
    const GetKey wanted{generation_, key};
    const auto reader = shared_->readers.insert(shared_->readers.end(), {.wanted = wanted});
    lock.unlock();
    shared_->Send(wanted);
    lock.lock();
    shared_->changed.wait(lock, [&] { return reader->answer || !State().ok(); });
    std::optional<absl::StatusOr<std::string>> answer = std::move(reader->answer);
    shared_->readers.erase(reader);
    if (answer && !cancelled_) return *std::move(answer);
    return State();
  }

  void Cancel() override {
    const std::lock_guard lock(shared_->mutex);
    cancelled_ = true;
    shared_->changed.notify_all();
  }

 private:
  absl::Status State() const {
    if (cancelled_ || shared_->closed) return absl::CancelledError("the store was closed");
    return shared_->lost;
  }

  const std::shared_ptr<Shared> shared_;
  const int64_t generation_;
  bool cancelled_ = false;
};

// Events run on a thread of their own, so that a handler may block on a store.
class Client final : public RendezvousClient {
 public:
  Client(const RendezvousOptions& options, RendezvousEvents events) : events_(std::move(events)) {
    LinkEvents link_events{.on_notice = [this](Notice notice) { Take(std::move(notice)); },
                           .on_lost = [this](absl::Status why) { Lose(std::move(why)); }};
    shared_->link = options.target.empty()
                        ? std::make_unique<LoneLink>(options, std::move(link_events))
                        : OpenGrpcLink(options, std::move(link_events));
    thread_ = std::thread([this] { Deliver(); });
  }

  ~Client() override {
    {
      const std::lock_guard lock(shared_->mutex);
      shared_->closed = true;
      shared_->changed.notify_all();
    }
    thread_.join();
    const std::lock_guard lock(shared_->link_mutex);
    shared_->link.reset();
  }

  void Send(Request request) override { shared_->Send(std::move(request)); }
  std::unique_ptr<KeyValueStore> OpenStore(int64_t generation) override {
    return std::make_unique<Store>(shared_, generation);
  }

 private:
  void Take(Notice notice) {
    if (std::holds_alternative<Heartbeat>(notice)) return;
    const std::lock_guard lock(shared_->mutex);
    if (const auto* value = std::get_if<Value>(&notice)) {
      for (Shared::Reader& reader : shared_->readers) {
        if (reader.wanted.generation == value->generation && reader.wanted.key == value->key) {
          reader.answer = value->value;
        }
      }
      if (value->value.ok() && HostOfNameKey(value->key)) shared_->notices.push_back(notice);
    } else {
      shared_->notices.push_back(std::move(notice));
    }
    shared_->changed.notify_all();
  }

  void Lose(absl::Status why) {
    const std::lock_guard lock(shared_->mutex);
    shared_->lost = std::move(why);
    shared_->changed.notify_all();
  }

  void Deliver() {
    while (true) {
      std::unique_lock lock(shared_->mutex);
      shared_->changed.wait(lock, [&] {
        return shared_->closed || !shared_->notices.empty() || !shared_->lost.ok();
      });
      if (shared_->closed) return;
      if (shared_->notices.empty()) {
        const absl::Status lost = shared_->lost;
        lock.unlock();
        Emit(events_.on_lost, lost);
        return;
      }
      const Notice notice = std::move(shared_->notices.front());
      shared_->notices.pop_front();
      lock.unlock();
      std::visit(Cases{[&](const Formed& it) { Emit(events_.on_generation, *it.generation); },
                       [&](const Refused& it) { Emit(events_.on_refused, it.worker, it.reason); },
                       [&](const Failed& it) { Emit(events_.on_failure, it.generation, it.cause); },
                       [&](const HostsUpdated& it) {
                         Emit(events_.on_hosts_updated, it.generation, it.updates);
                       },
                       [&](const Value& it) {
                         const int host = HostOfNameKey(it.key).value_or(0);
                         Emit(events_.on_host_name, it.generation, host, *it.value);
                       },
                       [](const auto&) {}},
                 notice);
    }
  }

  template <typename Event, typename... Arguments>
  static void Emit(const Event& event, const Arguments&... arguments) {
    if (event) event(arguments...);
  }

  const RendezvousEvents events_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::thread thread_;
};

}  // namespace
}  // namespace hvd::rendezvous

namespace hvd {

absl::StatusOr<std::unique_ptr<RendezvousClient>> RendezvousClient::Connect(
    const RendezvousOptions& options, RendezvousEvents events) {
  if (!options.target.empty() && options.token.empty()) {
    return absl::InvalidArgumentError("the job has no token; set HVD_JOB_TOKEN for all ranks");
  }
  return std::make_unique<rendezvous::Client>(options, std::move(events));
}

}  // namespace hvd
