#ifndef HVD_CLIENT_API_SESSION_HANDLE_H_
#define HVD_CLIENT_API_SESSION_HANDLE_H_

#include <atomic>
#include <memory>

#include "client/api/input_scan.h"
#include "client/runtime/session.h"
#include "hvd/hvd.h"

struct hvd_session {
  std::shared_ptr<hvd::Session> session;
  hvd_topology topology;  // As the program sees it.
  hvd::InputScan scan;
  std::atomic<int64_t> joins;
};

#endif  // HVD_CLIENT_API_SESSION_HANDLE_H_
