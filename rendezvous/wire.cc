#include "rendezvous/wire.h"

#include "absl/strings/str_cat.h"
#include "proto/rendezvous.pb.h"
#include "proto/types.h"
#include "rendezvous/excerpt.h"

namespace hvd::rendezvous {
namespace {

using WireVariables = google::protobuf::RepeatedPtrField<wire::Variable>;

void EncodeVariables(const Variables& variables, WireVariables& out) {
  for (const auto& [name, value] : variables) {
    wire::Variable& variable = *out.Add();
    variable.set_name(name);
    variable.set_value(value);
  }
}

Variables DecodeVariables(const WireVariables& in) {
  Variables variables;
  for (const wire::Variable& variable : in) variables[variable.name()] = variable.value();
  return variables;
}

void EncodeGeneration(const Generation& generation, wire::Notice::Generation& out) {
  out.set_number(generation.number);
  out.set_nonce(generation.nonce);
  for (const Host& host : generation.hosts) {
    wire::Notice::Host& entry = *out.add_hosts();
    entry.set_name(host.name);
    entry.set_address(host.address);
    entry.set_port(host.port);
    entry.mutable_workers()->Add(host.workers.begin(), host.workers.end());
    entry.mutable_ranks()->Add(host.ranks.begin(), host.ranks.end());
  }
  EncodeVariables(generation.settings, *out.mutable_settings());
}

Formed DecodeGeneration(const wire::Notice::Generation& in) {
  auto generation = std::make_shared<Generation>();
  generation->number = in.number();
  generation->nonce = in.nonce();
  for (const wire::Notice::Host& host : in.hosts()) {
    generation->hosts.push_back({.name = host.name(),
                                 .address = host.address(),
                                 .port = host.port(),
                                 .workers = {host.workers().begin(), host.workers().end()},
                                 .ranks = {host.ranks().begin(), host.ranks().end()}});
  }
  generation->settings = DecodeVariables(in.settings());
  return {generation};
}

void EncodeFailure(const Failure& failure, wire::Failure& out) {
  out.set_kind(static_cast<uint32_t>(failure.kind));
  for (const Suspect& suspect : failure.suspects) {
    wire::Failure::Suspect& entry = *out.add_suspects();
    entry.set_host(suspect.host);
    if (suspect.rank >= 0) entry.set_rank(suspect.rank);
    if (suspect.worker >= 0) entry.set_worker(suspect.worker);
  }
  out.set_details(failure.details);
  out.set_reporter(failure.reporter);
  if (failure.wait_status != Failure::kUnknownStatus) out.set_wait_status(failure.wait_status);
  out.set_amount(failure.amount);
}

// A peer of another version may have sent `text` alone, or a kind that this version lacks.
std::optional<Failure> DecodeFailure(const wire::Failure& in, const std::string& text) {
  if (in.kind() == 0 || in.kind() >= Failure::kKindCount) {
    return text.empty() ? std::nullopt : std::optional(Failure{.details = text});
  }
  Failure failure{.kind = static_cast<Failure::Kind>(in.kind()),
                  .details = in.details(),
                  .reporter = in.reporter(),
                  .wait_status = in.has_wait_status() ? in.wait_status() : Failure::kUnknownStatus,
                  .amount = in.amount()};
  for (const wire::Failure::Suspect& suspect : in.suspects()) {
    failure.suspects.push_back({suspect.host(), suspect.has_rank() ? suspect.rank() : -1,
                                suspect.has_worker() ? suspect.worker() : -1});
  }
  return failure;
}

void EncodeDepart(const Depart& depart, wire::Request::Depart& out) {
  out.set_worker(depart.worker);
  out.set_told(depart.told);
  if (!depart.end) return;
  out.set_cause(Describe(*depart.end));
  EncodeFailure(*depart.end, *out.mutable_end());
}

void EncodeReport(const Report& report, wire::Request::Report& out) {
  out.set_generation(report.generation);
  out.set_details(report.details);
  if (report.failure) {
    out.set_cause(Describe(*report.failure));
    EncodeFailure(*report.failure, *out.mutable_failure());
  }
  if (report.departure) {
    out.set_shutdown(Describe(*report.departure));
    EncodeFailure(*report.departure, *out.mutable_departure());
  }
  for (const Connection& connection : report.connections) {
    wire::Request::Report::Connection& entry = *out.add_connections();
    entry.set_peer(connection.peer);
    entry.set_opened_here(connection.opened_here);
    entry.set_works(connection.works);
  }
}

Report DecodeReport(const wire::Request::Report& in) {
  Report report{.generation = in.generation(),
                .failure = DecodeFailure(in.failure(), in.cause()),
                .details = in.details(),
                .departure = DecodeFailure(in.departure(), in.shutdown())};
  for (const wire::Request::Report::Connection& entry : in.connections()) {
    report.connections.push_back({entry.peer(), entry.opened_here(), entry.works()});
  }
  return report;
}

}  // namespace

std::string VersionComplaint(uint32_t protocol, const std::string& version) {
  return absl::StrCat("it runs hvd ", kVersion, " (protocol ", kRpcVersion,
                      ") and this host runs hvd ", version, " (protocol ", protocol,
                      "); install the same version on every host");
}

void Encode(const Request& request, wire::Request& out) {
  std::visit(Cases{[&](const Heartbeat&) { out.mutable_heartbeat(); },
                   [&](const Arrive& arrive) {
                     out.mutable_arrive()->set_worker(arrive.worker);
                     out.mutable_arrive()->set_size(arrive.size);
                     EncodeVariables(arrive.settings, *out.mutable_arrive()->mutable_settings());
                   },
                   [&](const Depart& depart) { EncodeDepart(depart, *out.mutable_depart()); },
                   [&](const Report& report) { EncodeReport(report, *out.mutable_report()); },
                   [&](const SetKey& set) {
                     out.mutable_set()->set_generation(set.generation);
                     out.mutable_set()->set_key(set.key);
                     out.mutable_set()->set_value(set.value);
                   },
                   [&](const GetKey& get) {
                     out.mutable_get()->set_generation(get.generation);
                     out.mutable_get()->set_key(get.key);
                   },
                   [&](const Goodbye&) { out.mutable_goodbye(); }},
             request);
}

void Encode(const Notice& notice, wire::Notice& out) {
  std::visit(Cases{[&](const Heartbeat&) { out.mutable_heartbeat(); },
                   [&](const Formed& formed) {
                     EncodeGeneration(*formed.generation, *out.mutable_generation());
                   },
                   [&](const Refused& refused) {
                     out.mutable_refused()->set_worker(refused.worker);
                     out.mutable_refused()->set_code(refused.reason.raw_code());
                     out.mutable_refused()->set_reason(std::string(refused.reason.message()));
                   },
                   [&](const Failed& failed) {
                     out.mutable_failed()->set_generation(failed.generation);
                     out.mutable_failed()->set_cause(Describe(failed.cause));
                     EncodeFailure(failed.cause, *out.mutable_failed()->mutable_failure());
                   },
                   [&](const HostsUpdated& updated) {
                     out.mutable_hosts_updated()->set_generation(updated.generation);
                     out.mutable_hosts_updated()->set_updates(updated.updates);
                   },
                   [&](const Value& value) {
                     out.mutable_value()->set_generation(value.generation);
                     out.mutable_value()->set_key(value.key);
                     if (value.value.ok()) {
                       out.mutable_value()->set_value(*value.value);
                     } else {
                       out.mutable_value()->set_error(std::string(value.value.status().message()));
                     }
                   }},
             notice);
}

std::optional<Request> Decode(const wire::Request& in) {
  switch (in.kind_case()) {
    case wire::Request::kHeartbeat:
      return Heartbeat{};
    case wire::Request::kArrive:
      return Arrive{in.arrive().worker(), in.arrive().size(),
                    DecodeVariables(in.arrive().settings())};
    case wire::Request::kDepart:
      return Depart{in.depart().worker(), DecodeFailure(in.depart().end(), in.depart().cause()),
                    in.depart().told()};
    case wire::Request::kReport:
      return DecodeReport(in.report());
    case wire::Request::kSet:
      return SetKey{in.set().generation(), in.set().key(), in.set().value()};
    case wire::Request::kGet:
      return GetKey{in.get().generation(), in.get().key()};
    case wire::Request::kGoodbye:
      return Goodbye{};
    default:
      return std::nullopt;
  }
}

std::optional<Notice> Decode(const wire::Notice& in) {
  switch (in.kind_case()) {
    case wire::Notice::kHeartbeat:
      return Heartbeat{};
    case wire::Notice::kGeneration:
      return DecodeGeneration(in.generation());
    case wire::Notice::kExcerpt: {
      std::optional<Generation> generation = ReadExcerpt(in.excerpt());
      if (!generation) return std::nullopt;
      return Formed{std::make_shared<Generation>(*std::move(generation))};
    }
    case wire::Notice::kRefused:
      return Refused{in.refused().worker(),
                     {static_cast<absl::StatusCode>(in.refused().code()), in.refused().reason()}};
    case wire::Notice::kFailed:
      return Failed{in.failed().generation(),
                    DecodeFailure(in.failed().failure(), in.failed().cause()).value_or(Failure{})};
    case wire::Notice::kHostsUpdated:
      return HostsUpdated{in.hosts_updated().generation(), in.hosts_updated().updates()};
    case wire::Notice::kValue: {
      const wire::Notice::Value& value = in.value();
      if (value.has_value()) return Value{value.generation(), value.key(), value.value()};
      return Value{value.generation(), value.key(), absl::AbortedError(value.error())};
    }
    default:
      return std::nullopt;
  }
}

}  // namespace hvd::rendezvous
