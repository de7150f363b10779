#ifndef HVD_CLIENT_API_DESCRIBE_MESSAGE_H_
#define HVD_CLIENT_API_DESCRIBE_MESSAGE_H_

#include "absl/status/statusor.h"
#include "client/post/post_call.h"
#include "client/runtime/op.h"

namespace hvd {

// Like Describe(), for a send or a receive. The Messenger checks what depends on the process set.
absl::StatusOr<PostCallPtr> DescribeMessage(const hvd_message& message, bool is_send,
                                            const hvd_topology& topology, Op& op);

}  // namespace hvd

#endif  // HVD_CLIENT_API_DESCRIBE_MESSAGE_H_
