#include "daemon/exchange/engine.h"

#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "daemon/exchange/host_backend.h"
#include "daemon/exchange/prefixed_store.h"
#include "platform/status_macros.h"
#include "platform/tcp.h"

namespace hvd {

Engine::Engine(Options options, const GpuLibrary& library)
    : options_(std::move(options)),
      devices_(std::make_unique<DeviceEngine>(DeviceEngine::Context{
          library, *options_.tree, options_.settings.negotiation.stall, options_.open_store,
          options_.on_error, options_.on_device_memory, options_.on_verdict})) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(Options given, const GpuLibrary& library) {
  std::unique_ptr<Engine> engine(new Engine(std::move(given), library));
  const Options& options = engine->options_;
  if (options.tree->host_count() == 1 && !options.settings.geometry.always_exchange) return engine;

  HVD_ASSIGN_OR_RETURN(engine->exchanger_,
                       engine->StartExchanger("", options.segment->host().exchanger_bell));
  return engine;
}

template <typename User>
absl::StatusOr<std::unique_ptr<User>> Engine::StartOnBackend(const std::string& name,
                                                             const auto& make) {
  KeyValueStore& store =
      *stores_.emplace_back(std::make_unique<PrefixedStore>(name, options_.open_store()));
  const auto start = [&]() -> absl::StatusOr<std::unique_ptr<User>> {
    const std::string interface = InterfaceWithAddress(options_.address).value_or("lo");
    numa_.PlaceThread("/sys/class/net/" + interface + "/device", options_.rank_pids);
    HVD_ASSIGN_OR_RETURN(auto backend, MakeHostBackend(options_.settings,
                                                       {.host = options_.host,
                                                        .host_count = options_.tree->host_count(),
                                                        .address = options_.address,
                                                        .secret = options_.secret + name,
                                                        .host_names = options_.tree->names(),
                                                        .on_peer = options_.on_peer},
                                                       store));
    return make(std::move(backend));
  };
  // On a thread of its own, whose NUMA affinity the back end's threads inherit. The loop keeps its
  // own.
  return std::async(std::launch::async, start).get();
}

absl::StatusOr<std::unique_ptr<Exchanger>> Engine::StartExchanger(const std::string& name,
                                                                  Bell& bell) {
  return StartOnBackend<Exchanger>(name, [&](std::unique_ptr<Backend> backend) {
    return std::make_unique<Exchanger>(*options_.segment, bell, std::move(backend),
                                       options_.settings.compression, options_.on_error);
  });
}

absl::Status Engine::Ship(const Shipment& shipment, int local_rank, int other_host) {
  std::unique_ptr<Shipper>& shipper = shippers_[shipment.dock];
  const auto make = [&](std::unique_ptr<Backend> backend) {
    return std::make_unique<Shipper>(*options_.segment, options_.post->dock(shipment.dock),
                                     options_.host, std::move(backend), options_.on_error);
  };
  if (!shipper) {
    HVD_ASSIGN_OR_RETURN(shipper,
                         StartOnBackend<Shipper>(absl::StrCat("dock", shipment.dock, "/"), make));
  }
  shipper->Add(shipment, local_rank, other_host);
  return absl::OkStatus();
}

Engine::~Engine() {
  // In parallel, since each may take a while.
  std::vector<std::jthread> shippers_ending;
  for (auto& shipper : shippers_) {
    if (shipper) shippers_ending.emplace_back([&shipper] { shipper.reset(); });
  }
  const std::jthread pinned_ending([this] { pinned_exchanger_.reset(); });
  const std::jthread ending([this] { devices_.reset(); });
  exchanger_.reset();
}

absl::StatusOr<std::shared_ptr<const SetSegment>> Engine::AddSet(int id, std::vector<int> ranks) {
  const int64_t serial = serials_++;
  const std::vector<int>& hosts = options_.tree->host_of_rank();
  Placement placement = Placement::OnHosts(std::move(ranks), hosts, options_.host);
  if (placement.site < 0) return nullptr;
  auto segment =
      std::make_shared<SetSegment>(std::move(placement), options_.settings.geometry, hosts);
  HVD_ASSIGN_OR_RETURN(auto memory, SharedMemory::Create(segment->bytes()));
  std::vector<pid_t> members;
  for (const int local_rank : segment->local_ranks())
    members.push_back(options_.rank_pids[local_rank]);
  numa_.PlaceWindow({memory->data(), memory->data() + memory->bytes()}, members);
  segment->Attach(std::move(memory));
  sets_[id] = {serial, segment, segment->window(SetSegment::Lane::kScheduled).shape.exchanged};
  // Connect at once, because connecting needs the rendezvous and a running job may lose it.
  if (id == kGlobalSet && exchanger_ && !options_.settings.use_oneccl) {
    exchanger_->Connect(serial, segment);
  }
  return segment;
}

void Engine::RemoveSet(int id) {
  const auto node = sets_.extract(id);
  if (!node) return;
  const Set& set = node.mapped();
  if (set.exchanged) exchanger_->RemoveSet(set.serial);
  if (set.exchanged && pinned_exchanger_) pinned_exchanger_->RemoveSet(set.serial);
  devices_->RemoveSet(id);
}

absl::Status Engine::Run(const DevicesChosen& devices) {
  return devices_->Open(*sets_.at(devices.set).segment, devices);
}

absl::Status Engine::Run(const TestRoute& test) {
  HVD_ASSIGN_OR_RETURN(const Batch batch, devices_->BeginTest(test.set));
  return Run(batch);
}

absl::Status Engine::Run(const Batch& batch) {
  const Set& set = sets_.at(batch.first().set);
  const Signature& signature = batch.first().signature;
  if (signature.kind == Kind::kBarrier || batch.sizes_only) return absl::OkStatus();
  if (signature.on_device) {
    HVD_ASSIGN_OR_RETURN(auto route, devices_->Run(batch));
    if (route->shape().exchanged && route->has_pinned_rail()) {
      if (!pinned_exchanger_) {
        HVD_ASSIGN_OR_RETURN(
            pinned_exchanger_,
            StartExchanger("pinned/", options_.segment->host().pinned_exchanger_bell));
      }
      pinned_exchanger_->Add(set.serial, set.segment, batch, std::move(route));
    }
  } else if (set.exchanged) {
    exchanger_->Add(set.serial, set.segment, batch);
  }
  return absl::OkStatus();
}

}  // namespace hvd
