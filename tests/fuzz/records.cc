// The encoding of records: between a rank and its agent, and between agents.
#include "daemon/negotiation/messages.h"
#include "daemon/negotiation/request_cache.h"
#include "proto/frames.h"
#include "proto/node_records.h"
#include "tests/fuzz/samples.h"
#include "tests/fuzz/targets.h"

namespace hvd::fuzz {
namespace {

void CheckLimits(const Request& request) {
  const Signature& signature = request.signature;
  Require(signature.tensors.size() <= kMaxGroupTensors, "a group is within its limit");
  for (const TensorSpec& tensor : signature.tensors) {
    Require(tensor.shape.size() <= kMaxDims && tensor.elements() >= 0 &&
                tensor.elements() <= kMaxTensorElements,
            "a tensor is within its limits");
  }
  Require(signature.bytes() >= 0 && !signature.Describe().empty(), "a request can be described");
}

template <typename Record>
bool RoundTrips(absl::string_view input, Record& record) {
  if (!wire::Decode(input, record)) return false;
  const std::string encoded = wire::Encode(record);
  Require(encoded.size() <= input.size(), "no encoding is shorter than ours");
  Record again, cut;
  Require(wire::Decode(encoded, again) && wire::Encode(again) == encoded, "a record round-trips");
  Require(!wire::Decode(encoded.substr(0, encoded.size() - 1), cut), "a cut record is refused");
  return true;
}

bool CheckRankRecord(absl::string_view input) {
  RankRecord record;
  if (!RoundTrips(input, record)) return false;
  if (const auto* item = std::get_if<Item>(&record)) CheckLimits(*item->request);
  return true;
}

bool CheckAgentRecord(absl::string_view input) {
  AgentRecord record;
  if (!RoundTrips(input, record)) return false;
  if (const auto* batch = std::get_if<Batch>(&record)) CheckLimits(batch->first());
  return true;
}

// The first packet on each of the Unix sockets, in both directions.
using Handshake = std::variant<Hello, Welcome, NodeRequest, NodeReply>;

bool CheckHandshake(absl::string_view input) {
  Handshake handshake;
  return RoundTrips(input, handshake);
}

// The input is a cache's capacity, then the bytes of a link. Each message on that link is passed on
// over a second link, as an agent in the middle of the tree would.
bool CheckAgentMessages(absl::string_view input) {
  SentRequests sent(TakeByte(input) % 8);
  ReceivedRequests received, received_next;
  FrameQueue link;
  link.Append(input);
  while (const auto frame = link.Pop()) {
    Message message, passed_on;
    if (!wire::Decode(*frame, message, received)) return false;
    Require(wire::Decode(wire::Encode(message, sent), passed_on, received_next),
            "the next agent accepts what this one has accepted");
    Require(wire::Encode(passed_on) == wire::Encode(message), "the caches change no message");
    if (const auto* ready = std::get_if<Ready>(&message)) CheckLimits(ready->request());
  }
  return link.unread().empty();
}

// A seed for each type of the variant that is valid with all its fields zero.
template <typename Variant>
std::vector<std::string> DefaultSeeds() {
  std::vector<std::string> seeds;
  for (int index = 0; index < std::variant_size_v<Variant>; ++index) {
    for (int zeros = 0; zeros < 64; ++zeros) {
      std::string seed = wire::Encode(index) + std::string(zeros, '\0');
      if (Variant record; wire::Decode(seed, record)) seeds.push_back(std::move(seed));
    }
  }
  return seeds;
}

}  // namespace

Target RankRecords() {
  Target target{"rank_records", CheckRankRecord, DefaultSeeds<RankRecord>()};
  for (const RequestPtr& request : SampleRequests()) {
    target.seeds.push_back(wire::Encode(RankRecord(Item{request, SampleRows(*request, 1, 2)})));
  }
  return target;
}

Target AgentRecords() {
  Target target{"agent_records", CheckAgentRecord, DefaultSeeds<AgentRecord>()};
  for (const RequestPtr& request : SampleRequests()) {
    const Item item{request, SampleRows(*request, 2, 2)};
    target.seeds.push_back(wire::Encode(AgentRecord(Batch{{item, item}})));
    target.seeds.push_back(wire::Encode(AgentRecord(PlanGranted{.item = item})));
  }
  return target;
}

Target Handshakes() {
  Target target{"handshakes", CheckHandshake, DefaultSeeds<Handshake>()};
  const Hello hello{.job = "job", .cpus = {0, 1}, .variables = {{"NAME", "value"}}};
  target.seeds.push_back(wire::Encode(Handshake(hello)));
  return target;
}

Target AgentMessages() {
  Target target{"agent_messages", CheckAgentMessages, {}};
  for (const std::string& message : DefaultSeeds<Message>()) {
    const std::string length = {static_cast<char>(message.size()), 0, 0, 0};
    target.seeds.push_back("\2" + length + message);
  }
  // Each request comes twice, and three requests take turns in a cache of two.
  FrameQueue link;
  SentRequests sent(2);
  const std::vector<RequestPtr> requests = SampleRequests();
  for (const int index : {0, 1, 2, 0}) {
    const RequestPtr& request = requests[index];
    link.Push(Message(Ready{{{request, RankSet::Range(0, 2), SampleRows(*request, 2, 2)}}}), sent);
    link.Push(Message(Entry(Batch{{{request, SampleRows(*request, 2, 2)}}})), sent);
  }
  target.seeds.push_back("\2" + std::string(link.unread()));
  return target;
}

}  // namespace hvd::fuzz
