#include "tests/daemon/negotiation/simulation.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "daemon/negotiation/negotiator.h"
#include "daemon/negotiation/request_cache.h"
#include "rendezvous/membership.h"
#include "window/parcels.h"

namespace hvd {
namespace {

namespace rv = rendezvous;

constexpr int kRendezvous = -1;  // In place of a machine's id.
constexpr int64_t kPatienceMillis = 120'000;
constexpr int kSubset = 1;

struct Rank {
  std::vector<Item> program;  // What is still to be submitted, last first.
  std::set<std::string> in_flight;
  bool joined = false;
};

// One agent's view of one generation.
struct Run {
  std::shared_ptr<const Generation> generation;
  int host = 0;
  std::unique_ptr<Negotiator> negotiator;
  std::vector<Rank> ranks;
  std::map<int, SentRequests> sent;
  std::map<int, ReceivedRequests> received;
  size_t position = 0;  // In the root's schedule.
};

struct Machine {
  std::string name;
  std::vector<int64_t> workers;
  bool dead = false, cut_off = false, finished = false;
  int64_t paused_until = 0;
  std::unique_ptr<Run> run;
  std::vector<std::function<void()>> early;  // From a generation of which it has not heard yet.

  bool running() const { return !dead && run && !run->negotiator->ended(); }
};

// What is the same for all agents of a generation.
struct Script {
  std::shared_ptr<const HostTree> tree;
  NegotiationOptions options;
  std::vector<int> subset;
  std::vector<std::string> schedule;
  std::set<std::string> scheduled_names;
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed),
        membership_({.elastic = true, .patience = std::chrono::seconds(20)}, "nonce") {}

  SimulationResult Play() {
    std::vector<int64_t> workers;
    // Ten hosts make the tree three deep.
    for (int hosts = Below(8) == 0 ? 10 + Below(8) : 1 + Below(5); hosts > 0; --hosts) {
      std::ranges::copy(AddMachine().workers, std::back_inserter(workers));
    }
    membership_.Add(workers);
    for (int id = 0; id < machines_.size(); ++id) Boot(id);
    for (int faults = Below(4); faults > 0; --faults) After(Below(600), [this] { Fault(); });
    TickRendezvous();
    while (!Over() && result_.violation.empty()) {
      auto event = events_.extract(events_.begin());
      now_ = event.key();
      Require(now_ < kPatienceMillis, "the job hangs");
      event.mapped()();
    }
    return result_;
  }

 private:
  int Below(int bound) { return static_cast<int>(random_() % bound); }
  rv::Clock::time_point Now() const {
    return rv::Clock::time_point(std::chrono::milliseconds(now_));
  }
  void After(int64_t millis, std::function<void()> event) {
    events_.emplace(now_ + millis, std::move(event));
  }
  void Require(bool condition, absl::string_view promise) {
    if (!condition && result_.violation.empty())
      result_.violation = absl::StrCat(promise, " at ", now_, " ms");
  }
  bool Over() const {
    // A host that is cut off must end its generation by itself. Newcomers may be left waiting.
    const auto is_over = [&](const Machine& it) {
      return !it.running() && (it.dead || it.cut_off || it.finished || !it.run || abandoned_);
    };
    return (result_.generations > 0 || abandoned_ || NobodyLeft()) &&
           std::ranges::all_of(machines_, is_over) && (finished_ || abandoned_ || NobodyLeft());
  }
  bool NobodyLeft() const {
    return std::ranges::all_of(machines_, [](const Machine& it) { return it.dead || it.cut_off; });
  }

  // Links keep their order. A paused machine gets its messages late, and then all at once.
  void Send(int from, int to, std::function<void()> arrive) {
    int64_t& last = last_arrival_[{from, to}];
    last = std::max(last, now_ + (Below(50) == 0 ? Below(400) : Below(8)));
    const auto is_cut = [this](int id) { return id != kRendezvous && machines_[id].cut_off; };
    events_.emplace(last, [=, this] {
      if (is_cut(from) || is_cut(to)) return;
      if (to == kRendezvous) return arrive();
      On(to, arrive);
    });
  }
  void On(int id, std::function<void()> work) {
    std::deque<std::function<void()>>& queue = backlog_[id];
    queue.push_back(std::move(work));
    events_.emplace(std::max(now_, machines_[id].paused_until), [this, id] { Resume(id); });
  }
  void Resume(int id) {
    Machine& machine = machines_[id];
    if (now_ < machine.paused_until)
      return After(machine.paused_until - now_, [this, id] { Resume(id); });
    // Handling several events before acting is what lets the root fuse.
    for (auto& queue = backlog_[id]; !queue.empty(); queue.pop_front()) {
      if (!machine.dead) queue.front()();
    }
    if (!machine.dead && machine.run) Act(id);
  }

  Machine& AddMachine() {
    Machine& machine = machines_.emplace_back();
    machine.name = absl::StrCat("h", machines_.size() - 1, ".");
    for (int count = 1 + Below(3); count > 0; --count) machine.workers.push_back(next_worker_++);
    return machine;
  }
  void Boot(int id) {
    membership_.Connect(id, {.name = machines_[id].name, .port = id}, Now());
    Arrive(id);
    TickAgent(id, Below(4));
  }
  void Arrive(int id) {
    for (const int64_t worker : machines_[id].workers) Tell(id, rv::Arrive{worker, 0, {}});
  }
  void TickAgent(int id, int count) {
    After(kTick.count(), [=, this] {
      On(id, [=, this] {
        if (machines_[id].running()) machines_[id].run->negotiator->Tick();
        if (count % 4 == 0) Tell(id, rv::Heartbeat{});
        TickAgent(id, count + 1);
      });
    });
  }

  // The rendezvous and the launcher.
  // ---------------------------------------------------------------

  void Tell(int id, rv::Request request) {
    Send(id, kRendezvous, [=, this] {
      Decide([&](rv::Actions& out) { membership_.Handle(id, request, Now(), out); });
    });
  }
  void TickRendezvous() {
    Decide([&](rv::Actions& out) { membership_.Tick(Now(), out); });
    After(500, [this] { TickRendezvous(); });
  }
  void Decide(const std::function<void(rv::Actions&)>& decide) {
    rv::Actions actions;
    decide(actions);
    for (const rv::News& news : actions.news) {
      if (const auto* formed = std::get_if<rv::Formed>(&news)) Form(*formed->generation);
      if (const auto* lost = std::get_if<rv::WorkerLost>(&news)) CheckBlame(HostOf(lost->worker));
      abandoned_ |= std::holds_alternative<rv::Abandoned>(news);
    }
    for (const auto& letter : actions.letters) {
      const int id = static_cast<int>(letter.agent);
      Send(kRendezvous, id, [this, id, notice = letter.notice] { Hear(id, notice); });
    }
  }
  void Form(const Generation& generation) {
    Require(generation.number == ++result_.generations, "a generation was skipped");
    for (const Machine& machine : machines_) {
      Require(!machine.running() || machine.cut_off, "two generations are live");
    }
    Script& script = scripts_[generation.number];
    script.tree = std::make_shared<HostTree>(generation);
    script.options.fusion_bytes = std::array{0, 64, 1 << 20}[Below(3)];
    for (int rank = 0; rank < script.tree->size(); ++rank) {
      if (Below(2) == 0) script.subset.push_back(rank);
    }
  }

  void Fault() {
    const int id = Below(static_cast<int>(machines_.size()));
    Machine& machine = machines_[id];
    if (machine.dead || machine.cut_off) return;
    ++result_.faults;
    switch (Below(5)) {
      case 0:  // Well within the limit on silence, so nobody may be blamed for it.
        if (machine.paused_until == 0) machine.paused_until = now_ + Below(1000);
        return;
      case 1:
        membership_.Add(AddMachine().workers);
        return Boot(static_cast<int>(machines_.size()) - 1);
      case 2:
        guilty_.push_back(machine.name);
        machine.cut_off = true;
        return;
      case 3:  // A rank dies, its agent says so, and the launcher takes the host away.
        guilty_.push_back(machine.name);
        return On(id, [this, id] {
          if (machines_[id].running()) machines_[id].run->negotiator->Blame(DeathOn(id));
          if (machines_[id].run) Act(id);
          Kill(id);
        });
      default:
        guilty_.push_back(machine.name);
        Kill(id);
    }
  }
  Failure DeathOn(int id) const {
    return {.kind = Failure::Kind::kRankEnded, .suspects = {{machines_[id].name}}};
  }
  void Kill(int id) {
    Machine& machine = machines_[id];
    machine.dead = true;
    if (machine.run) {
      for (const int host : machine.run->negotiator->Neighbours()) {
        ToNeighbour(id, host, [cause = DeathOn(id)](Run& run) { run.negotiator->Blame(cause); });
      }
    }
    Send(id, kRendezvous, [this, id] {
      Decide([&](rv::Actions& out) {
        membership_.Disconnect(id, out);
        membership_.End(machines_[id].workers, DeathOn(id), true, out);
      });
    });
  }
  std::string HostOf(int64_t worker) const {
    const auto has_it = [&](const Machine& it) { return it.workers.back() >= worker; };
    return std::ranges::find_if(machines_, has_it)->name;
  }
  void CheckBlame(const std::string& host) {
    Require(std::ranges::count(guilty_, host) > 0, "an innocent host is blamed: " + host);
  }

  // Agents. ---------------------------------------------------------------------------------------

  void Hear(int id, const rv::Notice& notice) {
    Machine& machine = machines_[id];
    if (const auto* failed = std::get_if<rv::Failed>(&notice)) {
      if (machine.run && machine.run->generation->number == failed->generation) {
        machine.run->negotiator->Fail(failed->cause);
        Act(id);
      }
    }
    const auto* formed = std::get_if<rv::Formed>(&notice);
    if (!formed) return;
    Require(!machine.running(), "an agent is in two generations");
    const std::vector<Host>& hosts = formed->generation->hosts;
    const int host = static_cast<int>(std::ranges::find(hosts, id, &Host::port) - hosts.begin());
    const Script& script = scripts_[formed->generation->number];
    machine.finished = false;
    machine.run = std::make_unique<Run>(Run{
        formed->generation, host, std::make_unique<Negotiator>(script.tree, host, script.options)});
    for (const int rank : hosts[host].ranks) {
      machine.run->ranks.push_back({.program = Program(script, rank)});
      Submit(
          *machine.run, std::ssize(machine.run->ranks) - 1,
          Make(kGlobalSet, kSetChangeName,
               {.kind = Kind::kAddProcessSet, .needs_every_rank = true, .values = script.subset}));
    }
    for (const auto& event : std::exchange(machine.early, {})) event();
  }

  void ToNeighbour(int from, int host, std::function<void(Run&)> event) {
    const Generation& generation = *machines_[from].run->generation;
    const int to = generation.hosts[host].port;
    Send(from, to,
         [this, to, number = generation.number, event] { InGeneration(to, number, event); });
  }
  void InGeneration(int id, int64_t number, const std::function<void(Run&)>& event) {
    Machine& machine = machines_[id];
    if (!machine.run || machine.run->generation->number < number) {
      machine.early.emplace_back([=, this] { InGeneration(id, number, event); });
    } else if (machine.run->generation->number == number) {
      event(*machine.run);
    }
  }

  void Act(int id) {
    Machine& machine = machines_[id];
    Run& run = *machine.run;
    for (bool more = true; more;) {
      // As if the network were busy now and then. The next tick lets go of what is held.
      Negotiator::Actions actions = run.negotiator->TakeActions(Below(8) == 0 ? 100 : 0);
      for (const auto& [host, message] : actions.messages) {
        const std::string bytes =
            wire::Encode(message, run.sent.try_emplace(host, 3).first->second);
        ToNeighbour(id, host, [this, bytes, from = run.host](Run& theirs) {
          Message decoded;
          Require(wire::Decode(bytes, decoded, theirs.received[from]), "a message is malformed");
          theirs.negotiator->Receive(from, std::move(decoded));
        });
      }
      Require(actions.warnings.empty(), "a warning without a stall");
      for (const Negotiator::Delivery& delivery : actions.deliveries) Deliver(id, delivery);
      more = !actions.deliveries.empty();
      if (!actions.failure) continue;
      const Suspect& suspect = actions.failure->suspects.at(0);
      if (actions.failure->kind == Failure::Kind::kRankLeft) {
        // A rank has died after the last rank began the shutdown, which stays the first cause.
        Require(suspect.rank == scripts_[run.generation->number].tree->size() - 1,
                "a rank that has not left is blamed for a shutdown");
      } else if (!machine.cut_off) {
        CheckBlame(suspect.host);
      }
      Tell(id, rv::Report{run.generation->number, *actions.failure, ""});
      Arrive(id);
    }
  }

  // Ranks. ----------------------------------------------------------------------------------------

  static Item Make(int set, const std::string& name, Signature signature) {
    return {std::make_shared<Request>(Request{set, name, true, std::move(signature)}), {}};
  }
  static std::string KeyOf(int set, const std::string& name) { return absl::StrCat(set, name); }

  std::vector<Item> Program(const Script& script, int rank) {
    const auto reduce = [](int64_t length) {
      return Signature{.kind = Kind::kAllreduce, .tensors = {{DType::kFloat32, {length}}}};
    };
    std::vector<Item> items;
    // Ranks have unequal numbers of these, and count as zeros in the rest.
    for (int index = 2 + rank % 3; index > 0; --index) {
      items.push_back(Make(kGlobalSet, absl::StrCat("sum", index), reduce(index)));
    }
    items.push_back(Make(kGlobalSet, "odd", reduce(rank == 1 ? 2 : 1)));
    const auto gather = [&](int set) {
      items.push_back(
          Make(set, "gather", {.kind = Kind::kAllgather, .tensors = {{DType::kInt8, {1}}}}));
      items.back().rows = {rank};
    };
    gather(kGlobalSet);
    if (HasSubset(script) && std::ranges::binary_search(script.subset, rank)) {
      gather(kSubset);
      items.push_back(Make(kSubset, "sum1", reduce(1)));
    }
    std::ranges::shuffle(items, random_);
    return items;
  }
  static std::vector<int> MembersOf(const Script& script, int set) {
    return set == kSubset ? script.subset : RankSet::Range(0, script.tree->size()).List();
  }
  static bool HasSubset(const Script& script) {
    return !script.subset.empty() && script.subset.size() < script.tree->size();
  }

  void Submit(Run& run, int64_t local_rank, Item item) {
    run.ranks[local_rank].in_flight.insert(KeyOf(item.request->set, item.request->name));
    const int rank = run.generation->hosts[run.host].ranks[local_rank];
    Cargo cargo;
    if (ParcelFormat::Suits(item.request->signature) && Below(8) != 0) {
      cargo = {ParcelOf(item.request->signature, rank, item.rows, static_cast<float>(rank))};
    }
    run.negotiator->Submit(static_cast<int>(local_rank), std::move(item), std::move(cargo));
  }
  // Holds `value` in every four bytes.
  static Parcel ParcelOf(const Signature& signature, int rank, std::span<const int64_t> rows,
                         float value) {
    const ParcelFormat format(signature, ParcelFormat::Sums::kOnTheWay);
    Parcel parcel{rank, std::string(format.Bytes(rank, rows), '\0')};
    std::fill_n(reinterpret_cast<float*>(parcel.data()), parcel.bytes.size() / 4, value);
    return parcel;
  }
  void CheckCargo(const Batch& batch, const std::vector<int>& members) {
    ++result_.carried;
    const Signature& signature = batch.first().signature;
    if (signature.Reduces()) {
      const auto sum = static_cast<float>(std::reduce(members.begin(), members.end()));
      const auto* sums = reinterpret_cast<const float*>(batch.cargo.at(0).data());
      return Require(std::count(sums, sums + signature.tensors[0].elements(), sum) ==
                         signature.tensors[0].elements(),
                     "a parcel is not summed exactly once");
    }
    Cargo expected;
    for (const int rank : members) {
      expected.push_back(
          ParcelOf(signature, rank, std::array<int64_t, 1>{rank}, static_cast<float>(rank)));
    }
    Require(wire::Encode(batch.cargo) == wire::Encode(expected), "parcels are out of order");
  }
  void Step(int id, int local_rank) {
    After(Below(40), [=, this, number = machines_[id].run->generation->number] {
      On(id, [=, this] {
        Run& run = *machines_[id].run;
        if (run.generation->number != number || run.negotiator->ended()) return;
        Rank& rank = run.ranks[local_rank];
        if (rank.program.empty()) {
          rank.joined = true;
          return Submit(run, local_rank, Make(kGlobalSet, kJoinName, {.kind = Kind::kJoin}));
        }
        Submit(run, local_rank, rank.program.back());
        rank.program.pop_back();
        Step(id, local_rank);
      });
    });
  }
  void Complete(Rank& rank, int set, const std::string& name, bool may_be_absent = false) {
    Require(rank.in_flight.erase(KeyOf(set, name)) == 1 || may_be_absent,
            name + " completed without being in flight");
  }

  void Deliver(int id, const Negotiator::Delivery& delivery) {
    Run& run = *machines_[id].run;
    Script& script = scripts_[run.generation->number];
    // Every agent's schedule is the root's, less the entries of sets that it has no part in.
    const std::string entry = wire::Encode(delivery.entry);
    if (run.host == 0) script.schedule.push_back(entry);
    // A batch with cargo uses no window, and so has no place in that order.
    const auto* carried = std::get_if<Batch>(&delivery.entry);
    if (carried && !carried->cargo.empty()) {
      CheckCargo(*carried, MembersOf(script, carried->first().set));
    } else {
      run.position =
          std::find(script.schedule.begin() + run.position, script.schedule.end(), entry) -
          script.schedule.begin() + 1;
    }
    Require(run.position <= script.schedule.size(), "agents disagree on the order");
    if (!result_.violation.empty()) return;
    if (run.host == 0) CheckAtRoot(script, delivery.entry);

    for (int local = 0; local < run.ranks.size(); ++local) {
      Rank& rank = run.ranks[local];
      const int number = run.generation->hosts[run.host].ranks[local];
      const auto begin_work = [&] {
        Complete(rank, kGlobalSet, kSetChangeName);
        Step(id, local);
      };
      Match(
          delivery.entry,
          [&](const Batch& batch) {
            const int set = batch.first().set;
            if (set == kSubset && !std::ranges::binary_search(script.subset, number)) return;
            for (const Item& item : batch.items) {
              Complete(rank, set, item.request->name, set == kGlobalSet && rank.joined);
            }
          },
          [&](const Refusal& refusal) {
            Require(std::ranges::count(delivery.concerned, local) == 1, "a rank missed a refusal");
            if (refusal.name == kSetChangeName) return begin_work();
            Complete(rank, refusal.set, refusal.name);
          },
          [&](const SetAdded&) { begin_work(); },
          [&](const AllJoined&) {
            Complete(rank, kGlobalSet, kJoinName);
            Require(rank.in_flight.empty(), "a collective never completed");
            if (number == script.tree->size() - 1) run.negotiator->Leave(local);
          },
          [&](const Closing&) {
            Submit(run, local, Make(kGlobalSet, kFarewellName, {.needs_every_rank = true}));
          },
          [&](const Finished&) { finished_ = machines_[id].finished = true; }, [](const auto&) {});
    }
    // Its processes exit, so those who had not heard of the end must not wait for them.
    if (machines_[id].finished) {
      Send(id, kRendezvous, [this, id] {
        Decide([&](rv::Actions& out) {
          membership_.End(machines_[id].workers, {.details = "done"}, false, out);
        });
      });
    }
  }

  void CheckAtRoot(Script& script, const Entry& entry) {
    if (const auto* refusal = std::get_if<Refusal>(&entry)) {
      ++result_.refused;
      Require(
          refusal->name == (refusal->name == "odd" || HasSubset(script) ? "odd" : kSetChangeName),
          "a sound collective was refused: " + refusal->outcome.message);
    }
    const auto* batch = std::get_if<Batch>(&entry);
    if (!batch) return;
    result_.fused += batch->items.size() > 1 ? 1 : 0;
    for (const Item& item : batch->items) {
      const Request& request = *item.request;
      ++result_.completed;
      Require(script.scheduled_names.insert(KeyOf(request.set, request.name)).second,
              request.name + " was scheduled twice");
      Require(request.name != "odd" || script.tree->size() == 1, "a mismatch was scheduled");
      if (request.name != "gather") continue;
      Require(std::ranges::equal(item.rows, MembersOf(script, request.set)),
              "rows are out of order");
    }
  }

  std::mt19937_64 random_;
  int64_t now_ = 0;
  std::multimap<int64_t, std::function<void()>> events_;
  std::map<std::pair<int, int>, int64_t> last_arrival_;
  std::map<int, std::deque<std::function<void()>>> backlog_;
  rv::Membership membership_;
  std::deque<Machine> machines_;
  std::map<int64_t, Script> scripts_;
  std::vector<std::string> guilty_;
  int64_t next_worker_ = 0;
  bool finished_ = false, abandoned_ = false;
  SimulationResult result_;
};

}  // namespace

SimulationResult Simulate(uint64_t seed) { return Simulation(seed).Play(); }

}  // namespace hvd
