#include "daemon/tree/neighbours.h"

#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {
namespace {

absl::StatusOr<TreeSocket> ConnectToAgent(const Host& host, const std::optional<TlsKey>& key) {
  HVD_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(host.address, host.port));
  return TreeSocket::Open(std::move(socket), key, TlsStream::Role::kClient);
}

}  // namespace

void Neighbours::Open(const Generation& generation, int cache_capacity,
                      const std::optional<TlsKey>& key) {
  for (const int host : context_.negotiator.Neighbours()) {
    TreeLink::Events events{
        .on_bytes = [this, host] { context_.negotiator.Hear(host); },
        .on_message = [this, host](Message message) { Receive(host, std::move(message)); },
        .on_broken = [this, host](TreeLink::Breakage how) { OnBroken(host, how); }};
    TreeLink& link =
        links_.try_emplace(host, context_.loop, cache_capacity, std::move(events)).first->second;
    if (host > context_.host) continue;  // A child connects to its parent.
    absl::StatusOr<TreeSocket> socket = ConnectToAgent(generation.hosts[host], key);
    if (socket.ok()) {
      const Greeting greeting = Greeting::Make(generation.number, context_.host, context_.secret);
      link.Attach(*std::move(socket), &greeting);
    } else {
      OnBroken(host, TreeLink::Breakage::kUnreachable, std::string(socket.status().message()));
    }
  }
}

void Neighbours::Adopt(const Greeting& greeting, TreeSocket socket) {
  if (!greeting.Proves(context_.secret) || greeting.host <= context_.host) return;
  const auto link = links_.find(static_cast<int>(greeting.host));
  if (link != links_.end() && !link->second.attached()) link->second.Attach(std::move(socket));
}

void Neighbours::SendToAll(const Message& message) {
  for (auto& [host, link] : links_) link.Send(message);
}

void Neighbours::Flush() {
  for (auto& [host, link] : links_) link.Flush();
}

void Neighbours::Testify() const {
  const Negotiator& negotiator = context_.negotiator;
  for (const auto& [host, link] : links_) {
    // Links that were cut together reach the limit on silence at slightly different times.
    const int64_t silence = negotiator.silent_ticks(host);
    const bool silent = silence > context_.options.silence_ticks * 3 / 4;
    if (!silent && !link.heard()) continue;
    context_.symptoms.NoteConnection(ConnectionTo(host, !silent), negotiator.tick() - silence);
  }
}

void Neighbours::Receive(int host, Message message) {
  if (auto* note = std::get_if<TimelineMessage>(&message)) {
    context_.on_timeline(host, std::move(*note));
  } else if (auto* mail = std::get_if<Mail>(&message)) {
    context_.on_mail(host, std::move(*mail));
  } else {
    context_.negotiator.Receive(host, std::move(message));
  }
}

void Neighbours::OnBroken(int host, TreeLink::Breakage how, std::string details) {
  Negotiator& negotiator = context_.negotiator;
  context_.symptoms.NoteConnection(ConnectionTo(host, false), negotiator.tick());
  Failure failure{.suspects = {context_.tree.HostAsSuspect(host)}, .details = std::move(details)};
  switch (how) {
    case TreeLink::Breakage::kUnreachable:
      // The parent may have ended this generation already. If not, the grace lets the other hosts
      // try their own connections, which shows which of the two ends is at fault.
      failure.kind = Failure::Kind::kAgentUnreachable;
      return context_.symptoms.Add(std::move(failure), negotiator.tick());
    case TreeLink::Breakage::kClosed:
      failure.kind = Failure::Kind::kAgentDied;
      return negotiator.Blame(std::move(failure));
    case TreeLink::Breakage::kMalformed:
      failure.kind = Failure::Kind::kAgentMalformed;
      failure.details = "a malformed message";
      return negotiator.Blame(std::move(failure));
  }
}

Connection Neighbours::ConnectionTo(int host, bool works) const {
  return {.peer = context_.tree.names()[host], .opened_here = host < context_.host, .works = works};
}

}  // namespace hvd
