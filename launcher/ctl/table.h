#ifndef HVD_LAUNCHER_CTL_TABLE_H_
#define HVD_LAUNCHER_CTL_TABLE_H_

#include <string>

#include "proto/status.pb.h"

namespace hvd::ctl {

// Formats the overview as tables for people to read.
std::string FormatOverview(const wire::Overview& overview);

}  // namespace hvd::ctl

#endif  // HVD_LAUNCHER_CTL_TABLE_H_
