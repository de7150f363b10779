#include "backends/tcp/connector.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "platform/crypto.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {
namespace {

// How much longer than the required paths a guessed one may take. It covers one lost SYN.
constexpr std::chrono::milliseconds kGraceForGuesses{1500};
// Beyond this many connections that have proved nothing, the oldest is closed.
constexpr size_t kMostStrangers = 64;
constexpr size_t kProofBytes = 64;
constexpr char kKept = '1', kDropped = '0';

std::string TcpKey(int from, int to) { return absl::StrCat("tcp/", from, "/", to); }

// Each is made once in a generation, so a proof is of no use a second time.
std::string ConnectionClaim(int from, int to, size_t index) {
  return absl::StrCat(TcpKey(from, to), "/", index);
}

std::string EncodeOffer(std::span<const Interface> offer) {
  std::string text;
  // The slash keeps an unknown subnet from being an empty word.
  for (const Interface& it : offer) {
    absl::StrAppend(&text, it.address, " ", it.subnet.empty() ? "/" : it.subnet, " ", it.megabits,
                    "\n");
  }
  return text;
}

absl::StatusOr<std::vector<Interface>> DecodeOffer(const std::string& text) {
  std::vector<Interface> offer;
  std::istringstream words(text);
  for (Interface it; words >> it.address >> it.subnet >> it.megabits;) offer.push_back(it);
  if (offer.empty() || EncodeOffer(offer) != text) {
    return absl::DataLossError("its list of interfaces is malformed");
  }
  return offer;
}

struct ListeningPlan {
  std::vector<TcpPath> paths;
  std::vector<int> ports;

  // Connections are numbered path by path.
  std::vector<size_t> PathOfEachConnection() const {
    std::vector<size_t> result;
    for (size_t i = 0; i < paths.size(); ++i) result.insert(result.end(), paths[i].connections, i);
    return result;
  }

  std::string Encode() const {
    std::string text;
    for (size_t i = 0; i < paths.size(); ++i) {
      absl::StrAppend(&text, paths[i].address, " ", ports[i], " ", paths[i].megabits, " ",
                      paths[i].connections, " ", paths[i].required ? 1 : 0, "\n");
    }
    return text;
  }

  static absl::StatusOr<ListeningPlan> Decode(const std::string& text) {
    ListeningPlan plan;
    std::istringstream words(text);
    TcpPath it;
    for (int port = 0;
         words >> it.address >> port >> it.megabits >> it.connections >> it.required;) {
      if (it.connections < 1 || it.connections > kMostConnectionsOnPath) break;
      plan.paths.push_back(it);
      plan.ports.push_back(port);
    }
    if (plan.paths.empty() || !plan.paths.front().required || plan.Encode() != text) {
      return absl::DataLossError("its list of ports is malformed");
    }
    return plan;
  }
};

// A short exchange on a new connection: it says one thing, and then hears another.
class Greeting {
 public:
  explicit Greeting(TcpStream stream) : stream_(std::move(stream)) {}

  void Begin(std::string say, size_t bytes_to_hear) {
    said_ = std::move(say);
    heard_.assign(bytes_to_hear, '\0');
    unsaid_ = said_.size();
    unheard_ = heard_.size();
  }

  // Returns whether the exchange is complete.
  absl::StatusOr<bool> Advance() {
    auto to_say = std::as_bytes(std::span(said_)).last(unsaid_);
    HVD_ASSIGN_OR_RETURN(events_, stream_.Write(to_say));
    unsaid_ = to_say.size();
    if (events_ != 0) return false;
    auto to_hear = std::as_writable_bytes(std::span(heard_)).last(unheard_);
    HVD_ASSIGN_OR_RETURN(events_, stream_.Read(to_hear));
    unheard_ = to_hear.size();
    return events_ == 0;
  }

  const std::string& heard() const { return heard_; }
  pollfd awaited() const { return {.fd = stream_.fd(), .events = events_}; }
  TcpStream TakeStream() { return std::move(stream_); }

 private:
  TcpStream stream_;
  std::string said_, heard_;
  size_t unsaid_ = 0, unheard_ = 0;
  TcpStream::Events events_ = 0;
};

using Greetings = std::vector<std::optional<Greeting>>;  // By the connection's number.

absl::Status AwaitSockets(std::vector<pollfd> sockets, int failed_signal, int timeout_ms = -1) {
  sockets.push_back({.fd = failed_signal, .events = POLLIN});
  if (poll(sockets.data(), sockets.size(), timeout_ms) < 0 && errno != EINTR) {
    return SystemError("can't wait for a connection");
  }
  return sockets.back().revents == 0 ? absl::OkStatus() : absl::AbortedError("it was aborted");
}

// `verdict` has kKept or kDropped for each connection.
absl::StatusOr<std::vector<TcpStream>> KeptStreams(Greetings& greetings,
                                                   const std::string& verdict) {
  std::vector<TcpStream> streams;
  for (size_t i = 0; i < greetings.size(); ++i) {
    if (verdict[i] == kDropped) continue;
    if (verdict[i] != kKept || !greetings[i]) {
      return absl::DataLossError("it chose a connection that was not made");
    }
    streams.push_back(greetings[i]->TakeStream());
  }
  if (streams.empty()) return absl::DataLossError("it chose no connection");
  return streams;
}

// The opener's connections, until each is proven or given up.
class Dialling {
 public:
  Dialling(const TcpConnector::Context& context, int site, ListeningPlan plan)
      : context_(context),
        site_(site),
        plan_(std::move(plan)),
        path_of_(plan_.PathOfEachConnection()),
        greetings_(path_of_.size()),
        proven_(path_of_.size()) {}

  absl::StatusOr<std::vector<TcpStream>> Run() {
    for (size_t i = 0; i < greetings_.size(); ++i) HVD_RETURN_IF_ERROR(Tolerate(i, Dial(i)));
    HVD_RETURN_IF_ERROR(AwaitProofs());
    const std::string verdict = Verdict();
    for (greetings_[0]->Begin(verdict, 0);;) {
      HVD_ASSIGN_OR_RETURN(const bool said, greetings_[0]->Advance());
      if (said) return KeptStreams(greetings_, verdict);
      HVD_RETURN_IF_ERROR(AwaitSockets({greetings_[0]->awaited()}, context_.failed_signal));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool IsRequired(size_t index) const { return plan_.paths[path_of_[index]].required; }

  absl::Status Tolerate(size_t index, const absl::Status& status) {
    if (status.ok() || IsRequired(index)) return status;
    greetings_[index].reset();
    return absl::OkStatus();
  }

  absl::Status Dial(size_t index) {
    const size_t path = path_of_[index];
    HVD_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(plan_.paths[path].address, plan_.ports[path]));
    HVD_ASSIGN_OR_RETURN(TcpStream stream, TcpStream::Open(std::move(socket), context_.key, true));
    const TransportOptions& options = context_.options;
    greetings_[index]
        .emplace(std::move(stream))
        .Begin(Prove(options.secret, ConnectionClaim(options.host, site_, index)), kProofBytes);
    return absl::OkStatus();
  }

  absl::Status Advance(size_t index) {
    HVD_ASSIGN_OR_RETURN(const bool heard, greetings_[index]->Advance());
    const TransportOptions& options = context_.options;
    if (heard && !IsProof(greetings_[index]->heard(), options.secret,
                          ConnectionClaim(site_, options.host, index))) {
      return absl::PermissionDeniedError("what answered does not know the job's secret");
    }
    proven_[index] = heard;
    return absl::OkStatus();
  }

  absl::Status AwaitProofs() {
    for (std::optional<Clock::time_point> deadline;;) {
      std::vector<pollfd> awaited;
      bool awaits_required = false;
      for (size_t i = 0; i < greetings_.size(); ++i) {
        if (greetings_[i] && !proven_[i]) HVD_RETURN_IF_ERROR(Tolerate(i, Advance(i)));
        if (!greetings_[i] || proven_[i]) continue;
        awaited.push_back(greetings_[i]->awaited());
        awaits_required |= IsRequired(i);
      }
      if (awaited.empty()) return absl::OkStatus();
      int timeout_ms = -1;
      if (!awaits_required) {
        if (!deadline) deadline = Clock::now() + kGraceForGuesses;
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Clock::now());
        timeout_ms = static_cast<int>(left.count());
        if (timeout_ms <= 0) return absl::OkStatus();
      }
      HVD_RETURN_IF_ERROR(AwaitSockets(std::move(awaited), context_.failed_signal, timeout_ms));
    }
  }

  std::string Verdict() const {
    std::vector<bool> connected(plan_.paths.size(), true);
    for (size_t i = 0; i < path_of_.size(); ++i) {
      if (!proven_[i]) connected[path_of_[i]] = false;
    }
    const std::vector<bool> kept = KeepPaths(plan_.paths, connected, context_.tcp);
    std::string verdict;
    for (const size_t path : path_of_) verdict += kept[path] ? kKept : kDropped;
    return verdict;
  }

  const TcpConnector::Context& context_;
  const int site_;
  const ListeningPlan plan_;
  const std::vector<size_t> path_of_;
  Greetings greetings_;
  std::vector<bool> proven_;
};

// The acceptor's connections, until the verdict. Anything may connect to its ports. What does not
// prove the secret is told nothing, and can neither fail nor delay the rest.
class Answering {
 public:
  Answering(const TcpConnector::Context& context, int site, std::vector<Fd> listeners, size_t count)
      : context_(context), site_(site), listeners_(std::move(listeners)), greetings_(count) {}

  absl::StatusOr<std::vector<TcpStream>> Run() {
    for (;;) {
      std::vector<pollfd> awaited;
      for (const Fd& listener : listeners_) {
        HVD_RETURN_IF_ERROR(AcceptOne(listener));
        awaited.push_back({.fd = listener.get(), .events = POLLIN});
      }
      strangers_.remove_if([this](Greeting& stranger) { return Identify(stranger); });
      for (const Greeting& stranger : strangers_) awaited.push_back(stranger.awaited());

      for (size_t i = 1; i < greetings_.size(); ++i) {
        if (!greetings_[i]) continue;
        // If it breaks, the opener sees that too, and decides what follows from it.
        const absl::StatusOr<bool> said = greetings_[i]->Advance();
        if (!said.ok()) greetings_[i].reset();
        if (said.ok() && !*said) awaited.push_back(greetings_[i]->awaited());
      }
      if (greetings_[0]) {
        HVD_ASSIGN_OR_RETURN(const bool heard, greetings_[0]->Advance());
        if (heard) return KeptStreams(greetings_, greetings_[0]->heard());
        awaited.push_back(greetings_[0]->awaited());
      }
      HVD_RETURN_IF_ERROR(AwaitSockets(std::move(awaited), context_.failed_signal));
    }
  }

 private:
  absl::Status AcceptOne(const Fd& listener) {
    Fd socket = AcceptTcp(listener);
    if (!socket.valid()) {
      if (errno != EMFILE && errno != ENFILE) return absl::OkStatus();
      if (strangers_.empty()) return SystemError("can't accept a connection");
      strangers_.pop_front();
      return absl::OkStatus();
    }
    HVD_ASSIGN_OR_RETURN(TcpStream stream, TcpStream::Open(std::move(socket), context_.key, false));
    strangers_.emplace_back(std::move(stream)).Begin("", kProofBytes);
    if (strangers_.size() > kMostStrangers + greetings_.size()) strangers_.pop_front();
    return absl::OkStatus();
  }

  // Returns whether it is a stranger no more: either one of `greetings_`, or refused.
  bool Identify(Greeting& stranger) {
    const absl::StatusOr<bool> heard = stranger.Advance();
    if (!heard.ok() || !*heard) return !heard.ok();
    const TransportOptions& options = context_.options;
    for (size_t i = 0; i < greetings_.size(); ++i) {
      if (greetings_[i] ||
          !IsProof(stranger.heard(), options.secret, ConnectionClaim(site_, options.host, i))) {
        continue;
      }
      greetings_[i]
          .emplace(stranger.TakeStream())
          .Begin(Prove(options.secret, ConnectionClaim(options.host, site_, i)),
                 i == 0 ? greetings_.size() : 0);
      break;
    }
    return true;
  }

  const TcpConnector::Context& context_;
  const int site_;
  const std::vector<Fd> listeners_;
  std::list<Greeting> strangers_;
  Greetings greetings_;
};

}  // namespace

absl::StatusOr<std::vector<TcpStream>> TcpConnector::Connect(int site) const {
  return Opens(site) ? Open(site) : Accept(site);
}

absl::StatusOr<std::vector<TcpStream>> TcpConnector::Open(int site) const {
  const int host = context_.options.host;
  HVD_RETURN_IF_ERROR(context_.store.Set(TcpKey(host, site), EncodeOffer(context_.offer)));
  HVD_ASSIGN_OR_RETURN(const std::string text, context_.store.Get(TcpKey(site, host)));
  HVD_ASSIGN_OR_RETURN(ListeningPlan plan, ListeningPlan::Decode(text));
  context_.on_connecting(site);
  auto streams = Dialling(context_, site, std::move(plan)).Run();
  if (!streams.ok()) return Broken(site, streams.status());
  return streams;
}

absl::StatusOr<std::vector<TcpStream>> TcpConnector::Accept(int site) const {
  const int host = context_.options.host;
  HVD_ASSIGN_OR_RETURN(const std::string text, context_.store.Get(TcpKey(site, host)));
  HVD_ASSIGN_OR_RETURN(const std::vector<Interface> offer, DecodeOffer(text));
  ListeningPlan plan;
  std::vector<Fd> listeners;
  for (const TcpPath& path : PlanPaths(context_.offer, offer, context_.tcp)) {
    absl::StatusOr<TcpListener> listener = ListenTcp(path.address);
    if (!listener.ok() && path.required) return listener.status();
    if (!listener.ok()) continue;
    plan.paths.push_back(path);
    plan.ports.push_back(listener->port);
    listeners.push_back(std::move(listener->socket));
  }
  HVD_RETURN_IF_ERROR(context_.store.Set(TcpKey(host, site), plan.Encode()));
  context_.on_connecting(site);
  auto streams =
      Answering(context_, site, std::move(listeners), plan.PathOfEachConnection().size()).Run();
  if (!streams.ok()) return Broken(site, streams.status());
  return streams;
}

absl::Status TcpConnector::Broken(int site, absl::Status cause) const {
  context_.on_broken(site, cause);
  return cause;
}

}  // namespace hvd
