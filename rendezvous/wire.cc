#include "rendezvous/wire.h"

#include "absl/strings/str_cat.h"
#include "proto/rendezvous.pb.h"
#include "proto/types.h"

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
                   [&](const Depart& depart) {
                     out.mutable_depart()->set_worker(depart.worker);
                     out.mutable_depart()->set_cause(depart.cause);
                   },
                   [&](const Report& report) {
                     out.mutable_report()->set_generation(report.generation);
                     out.mutable_report()->set_cause(report.cause);
                     out.mutable_report()->set_details(report.details);
                     out.mutable_report()->set_shutdown(report.shutdown);
                   },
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
                     out.mutable_failed()->set_cause(failed.cause);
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
      return Depart{in.depart().worker(), in.depart().cause()};
    case wire::Request::kReport:
      return Report{in.report().generation(), in.report().cause(), in.report().details(),
                    in.report().shutdown()};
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
    case wire::Notice::kRefused:
      return Refused{in.refused().worker(),
                     {static_cast<absl::StatusCode>(in.refused().code()), in.refused().reason()}};
    case wire::Notice::kFailed:
      return Failed{in.failed().generation(), in.failed().cause()};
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
