#include "client/api/describe_message.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "client/api/describe.h"
#include "platform/status_macros.h"

namespace hvd {

static_assert(HVD_ANY_RANK == kAnyRank);

absl::StatusOr<PostCallPtr> DescribeMessage(const hvd_message& message, bool is_send,
                                            const hvd_topology& topology, Op& op) {
  op.is_message = true;
  op.request.name = is_send ? "send" : "receive";
  if (message.peer == topology.rank) return Refuse(op, "a rank can't send to itself");
  if (message.peer < (is_send ? 0 : kAnyRank) || message.peer >= topology.size) {
    return Refuse(
        op, absl::StrCat("there is no rank ", message.peer, " in a job of size ", topology.size));
  }
  const absl::string_view name = message.name ? message.name : "";
  if (name.size() > kMaxNameBytes) {
    return Refuse(op, absl::StrCat("the name \"", name.substr(0, 40), "...\" has ", name.size(),
                                   " bytes; the limit is ", kMaxNameBytes));
  }
  if (!message.tensor) return Refuse(op, "it has no tensor");
  // The tensor must be one that a broadcast would take.
  const hvd_request request{.kind = HVD_BROADCAST,
                            .tensor_count = 1,
                            .inputs = message.tensor,
                            .outputs = is_send ? nullptr : message.tensor};
  HVD_RETURN_IF_ERROR(Describe(request, topology.size, op));
  const TensorSpec& tensor = op.signature().tensors.front();
  auto call = std::make_unique<PostCall>();
  call->is_send = is_send;
  call->peer = message.peer;
  call->label = {.set = message.process_set, .tag = message.tag, .name = std::string(name)};
  call->contents = {tensor.dtype, tensor.elements(), op.signature().on_device};
  call->view = is_send ? &op.operands.front().input : &op.operands.front().output;
  call->has_callback = message.on_done != nullptr;
  return call;
}

}  // namespace hvd
