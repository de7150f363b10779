#ifndef HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_
#define HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_

#include <string>

#include "proto/records.h"

namespace hvd {

// Gives the libraries that the agent will load the first rank's settings, which they read from the
// environment. Call it once, while the process has no other thread.
void AdoptEnvironment(const Hello& hello, const std::string& address);

}  // namespace hvd

#endif  // HVD_DAEMON_EXCHANGE_LIBRARY_ENVIRONMENT_H_
