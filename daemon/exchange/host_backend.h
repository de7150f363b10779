// The choice of what carries CPU tensors between hosts.
#ifndef HVD_DAEMON_EXCHANGE_HOST_BACKEND_H_
#define HVD_DAEMON_EXCHANGE_HOST_BACKEND_H_

#include <memory>

#include "backends/algorithms/transport_options.h"
#include "backends/backend.h"
#include "daemon/settings.h"

namespace hvd {

// The back end that a job with these settings uses. The tree threshold and the silence come from
// `settings`, not from `options`. `store` must outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> MakeHostBackend(const Settings& settings,
                                                         TransportOptions options,
                                                         KeyValueStore& store);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_HOST_BACKEND_H_
