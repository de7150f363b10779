// The C ABI, over Session.
#include <algorithm>
#include <climits>
#include <cstring>
#include <filesystem>
#include <memory>
#include <new>
#include <set>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/api/describe.h"
#include "client/api/describe_message.h"
#include "client/api/session_handle.h"
#include "client/bootstrap/agent_program.h"
#include "client/bootstrap/launch_info.h"
#include "client/runtime/session.h"
#include "hvd/hvd.h"
#include "platform/settings.h"
#include "platform/status_macros.h"
#include "window/device/loader.h"

namespace hvd {
namespace {

static_assert(HVD_COMPLEX128 + 1 == kDTypeCount && HVD_BOOL == static_cast<int>(DType::kBool) &&
              HVD_PRODUCT + 1 == kReduceOpCount && HVD_GATHER_SHARES + 1 == kKindCount);

std::string& LastError() {
  thread_local std::string message;
  return message;
}

hvd_status Report(const absl::Status& status) {
  if (status.ok()) return HVD_OK;
  LastError() = std::string(status.message());
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
      return HVD_INVALID_ARGUMENT;
    case absl::StatusCode::kFailedPrecondition:
      return HVD_MISMATCH;
    case absl::StatusCode::kUnimplemented:
      return HVD_UNSUPPORTED;
    case absl::StatusCode::kResourceExhausted:
      return HVD_OUT_OF_MEMORY;
    case absl::StatusCode::kCancelled:
      return HVD_SHUT_DOWN;
    case absl::StatusCode::kNotFound:
      return HVD_REMOVED;
    case absl::StatusCode::kAborted:
      return HVD_INTERRUPTED;
    default:
      return HVD_FAILED;
  }
}

// Like Report(), for a call on a session. The launcher learns from `told_of_end` that a later exit
// of this process is no first cause.
hvd_status ReportOn(const std::shared_ptr<Session>& session, const absl::Status& status) {
  const hvd_status code = Report(status);
  if ((code == HVD_SHUT_DOWN || code == HVD_FAILED) && session && !session->inherited()) {
    const AgentLink& link = session->link();
    link.segment().rank(link.topology().local_rank).told_of_end = true;
  }
  return code;
}

// No exception may cross the C ABI.
absl::Status CatchOutOfMemory(const char* action, const auto& call) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return SystemError(action, ENOMEM);
  }
}

// Fields that the caller's version of a structure lacks are zero.
template <typename T>
absl::StatusOr<T> Widen(const T* given) {
  if (!given || given->struct_size == 0) {
    return absl::InvalidArgumentError("a structure is missing, or its struct_size is not set");
  }
  T whole{};
  std::memcpy(&whole, given, std::min(given->struct_size, sizeof(T)));
  return whole;
}

absl::Status Init(const hvd_init_options* given, hvd_session** session) {
  hvd_init_options options{};
  if (given) {
    HVD_ASSIGN_OR_RETURN(options, Widen(given));
  }
  std::optional<std::span<const int32_t>> subset;
  if (options.ranks) subset.emplace(options.ranks, std::max(options.rank_count, 0));
  const auto interrupted = [&] {
    return options.interrupted && options.interrupted(options.context) != 0;
  };
  HVD_ASSIGN_OR_RETURN(const Hello hello, HelloFromEnvironment(subset, interrupted));
  HVD_ASSIGN_OR_RETURN(auto opened, Session::Open(hello, interrupted));
  hvd_topology topology = opened->link().topology();
  // Programs pick their GPU by local rank, so a worker keeps the one that hvdrun has given it.
  if (hello.elastic) {
    topology.local_rank = NumberSetting("HVD_LOCAL_RANK", 0, INT_MAX).value_or(topology.local_rank);
  }
  *session = new hvd_session{std::move(opened), topology};
  return absl::OkStatus();
}

// Gives the caller the operation, if `submit` accepts it. `request` may also be an hvd_message.
absl::Status HandOut(const std::shared_ptr<Session>& session, const auto& request, const OpPtr& op,
                     hvd_op** handle, const auto& submit) {
  if (request.on_done) {
    op->on_done = [call = request.on_done, context = request.context](Op& done) {
      call(&done, context);
    };
  }
  op->session = session;
  op->callers_reference = op;
  *handle = op.get();
  op->finishes_on_gpu = request.flags & HVD_FINISH_ON_GPU;
  const auto stream =
      request.flags & HVD_AFTER_ALL_STREAMS ? std::nullopt : std::optional(request.stream);
  absl::Status status = submit(request.flags & HVD_WILL_WAIT, stream);
  if (!status.ok()) {
    op->callers_reference = nullptr;
    *handle = nullptr;
  }
  return status;
}

absl::Status Submit(hvd_session& owner, const hvd_request* given, hvd_op** handle) {
  const std::shared_ptr<Session>& session = owner.session;
  HVD_ASSIGN_OR_RETURN(const hvd_request request, Widen(given));
  const auto op = std::make_shared<Op>();
  HVD_RETURN_IF_ERROR(Describe(request, session->link().topology().size, *op));
  if (!session->inherited()) owner.scan.Scan(request);
  if (request.kind == HVD_JOIN) ++owner.joins;
  return HandOut(session, request, op, handle, [&](bool will_wait, std::optional<void*> stream) {
    return session->Submit(op, will_wait, stream);
  });
}

absl::Status SubmitMessage(const std::shared_ptr<Session>& session, const hvd_message* given,
                           bool is_send, hvd_op** handle) {
  HVD_ASSIGN_OR_RETURN(const hvd_message message, Widen(given));
  const auto op = std::make_shared<Op>();
  HVD_ASSIGN_OR_RETURN(PostCallPtr call,
                       DescribeMessage(message, is_send, session->link().topology(), *op));
  return HandOut(session, message, op, handle, [&](bool will_wait, std::optional<void*> stream) {
    return session->SubmitMessage(op, std::move(call), will_wait, stream);
  });
}

}  // namespace
}  // namespace hvd

using hvd::Report;
using hvd::ReportOn;

const char* hvd_version() { return hvd::kVersion; }

const char* hvd_last_error() { return hvd::LastError().c_str(); }

int hvd_cuda_built() { return access(hvd::GpuLibraryPath().c_str(), R_OK) == 0; }

int hvd_gpu_can_order_all_streams() {
  const auto driver = hvd::LoadGpuDriver();
  return driver.ok() && (*driver)->CanRecordAll();
}

int hvd_nccl_version() {
  // The agent's program loads NCCL to find out, so that the training process never does.
  int version = 0;
  const bool known =
      hvd_cuda_built() &&
      absl::SimpleAtoi(hvd::AskAgentProgram("--nccl-version").value_or(""), &version);
  return known ? version : 0;
}

hvd_status hvd_init(const hvd_init_options* options, hvd_session** session) {
  return Report(
      hvd::CatchOutOfMemory("can't join the job", [&] { return hvd::Init(options, session); }));
}

void hvd_shutdown(hvd_session* session) { session->session->Shutdown(); }

void hvd_session_free(hvd_session* session) {
  // A forked child must not touch the locks, the thread or the addresses of its parent.
  if (!session || session->session->inherited()) return;
  session->session->Shutdown();
  delete session;
}

const hvd_topology* hvd_session_topology(const hvd_session* session) { return &session->topology; }

hvd_status hvd_session_check(hvd_session* session) {
  return ReportOn(session->session, session->session->Check());
}

int hvd_session_reported_end(const hvd_session* session) {
  if (session->session->inherited()) return 0;
  const auto& link = session->session->link();
  return link.segment().rank(link.topology().local_rank).told_of_end ? 1 : 0;
}

const char* hvd_gpu_route(const hvd_session* session, int32_t process_set) {
  if (session->session->inherited()) return nullptr;
  const auto route = session->session->gpu_route(process_set);
  return route ? NameOf(*route) : nullptr;
}

uint32_t hvd_host_updates(const hvd_session* session) {
  if (session->session->inherited()) return 0;
  return session->session->link().segment().host().host_updates.load();
}

hvd_status hvd_start_timeline(hvd_session* session, const char* path, int mark_cycles) {
  if (!path || !*path) return Report(absl::InvalidArgumentError("the timeline needs a path"));
  if (std::strlen(path) >= PATH_MAX) {
    return Report(absl::InvalidArgumentError(
        absl::StrCat("the timeline's path must have fewer than ", PATH_MAX, " bytes")));
  }
  std::error_code ignored;
  return Report(session->session->ChangeTimeline(
      {std::filesystem::absolute(path, ignored), mark_cycles != 0}));
}

hvd_status hvd_stop_timeline(hvd_session* session) {
  return Report(session->session->ChangeTimeline({}));
}

hvd_status hvd_submit(hvd_session* session, const hvd_request* request, hvd_op** op) {
  const auto submit = [&] { return hvd::Submit(*session, request, op); };
  return ReportOn(session->session, hvd::CatchOutOfMemory("can't submit a collective", submit));
}

hvd_status hvd_send(hvd_session* session, const hvd_message* message, hvd_op** op) {
  const auto submit = [&] { return hvd::SubmitMessage(session->session, message, true, op); };
  return ReportOn(session->session, hvd::CatchOutOfMemory("can't submit a send", submit));
}

hvd_status hvd_receive(hvd_session* session, const hvd_message* message, hvd_op** op) {
  const auto submit = [&] { return hvd::SubmitMessage(session->session, message, false, op); };
  return ReportOn(session->session, hvd::CatchOutOfMemory("can't submit a receive", submit));
}

hvd_status hvd_wait(hvd_op* op, int32_t timeout_ms) {
  if (!op->done()) {
    hvd::Session::Timeout timeout;
    if (timeout_ms >= 0) timeout.emplace(timeout_ms);
    // A session is freed only once all its operations are done.
    const std::shared_ptr<hvd::Session> session = op->session.lock();
    if (session && !session->Wait(*op, timeout)) return HVD_PENDING;
  }
  return op->status.ok() ? HVD_OK : ReportOn(op->session.lock(), op->status);
}

void hvd_op_note_location(hvd_op* op, const char* location) {
  if (const auto session = op->session.lock()) session->NoteBlocked(*op, location);
}

int hvd_op_abandon(hvd_op* op, const char* reason) {
  const auto session = op->session.lock();
  if (op->done() || !session || !session->Abandon(*op, reason)) return 0;
  if (op->done()) ReportOn(session, op->status);
  return 1;
}

const char* hvd_op_missing_ranks(const hvd_op* op) {
  thread_local std::string ranks;
  const auto session = op->session.lock();
  ranks = session ? session->MissingRanks(*op) : "";
  return ranks.c_str();
}

hvd_status hvd_op_order_stream(hvd_op* op, void* stream) {
  hvd::DevicePart* device = op->device.get();
  if (!device) return HVD_OK;
  if (!op->done()) return HVD_PENDING;
  if (!device->results_ready) return HVD_OK;
  // The framework may reuse the inputs' memory on their own stream as soon as they are freed.
  const bool first = device->result_streams.empty();
  const std::set<void*> streams = {stream, first ? device->submit_stream.value_or(stream) : stream};
  for (void* each : streams) {
    const absl::Status usable = device->gpu->CheckNotCapturing(each);
    if (!usable.ok()) return Report(hvd::ErrorAbout(*op, usable));
  }
  for (void* each : streams) device->gpu->Await(each, device->results_ready);
  std::erase(device->result_streams, stream);
  device->result_streams.push_back(stream);
  return HVD_OK;
}

hvd_status hvd_op_output(const hvd_op* op, int32_t index, hvd_tensor* output) {
  if (!op->done()) return HVD_PENDING;
  if (!op->status.ok()) return ReportOn(op->session.lock(), op->status);
  if (index < 0 || index >= op->outputs.size()) {
    return Report(hvd::Refuse(*op, absl::StrCat("the library has allocated no output ", index)));
  }
  const hvd::OwnedTensor& tensor = op->outputs[index];
  *output = {.data = tensor.data.get(),
             .shape = tensor.shape.data(),
             .strides = nullptr,
             .ndim = static_cast<int32_t>(tensor.shape.size()),
             .dtype = static_cast<int32_t>(op->signature().tensors[index].dtype),
             .device = op->device_ordinal};
  return HVD_OK;
}

const int64_t* hvd_op_received_splits(const hvd_op* op, int32_t* count) {
  *count = op->done() ? static_cast<int32_t>(op->received_splits.size()) : 0;
  return *count > 0 ? op->received_splits.data() : nullptr;
}

int64_t hvd_op_value(const hvd_op* op) { return op->done() ? op->value : -1; }

void hvd_op_free(hvd_op* op) {
  if (op) const hvd::OpPtr last = std::move(op->callers_reference);
}
