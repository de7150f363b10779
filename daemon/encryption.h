#ifndef HVD_DAEMON_ENCRYPTION_H_
#define HVD_DAEMON_ENCRYPTION_H_

#include "absl/status/status.h"
#include "daemon/settings.h"

namespace hvd {

// Keeps an encrypted job to the connections that hvd makes itself. It refuses the settings that ask
// for another library's, and leaves NCCL out of the default routes.
absl::Status ConfineToEncrypted(const Variables& variables, Settings& settings);

}  // namespace hvd

#endif  // HVD_DAEMON_ENCRYPTION_H_
