// What a failure's report says of the collectives that a host's ranks submitted last.
#ifndef HVD_DAEMON_RANKS_HISTORIES_H_
#define HVD_DAEMON_RANKS_HISTORIES_H_

#include <string>
#include <vector>

#include "daemon/ranks/local_ranks.h"

namespace hvd {

// One line for all ranks that have the same history, with only what the program would recognise.
std::string DescribeHistories(const std::vector<RankSnapshot>& ranks);

}  // namespace hvd

#endif  // HVD_DAEMON_RANKS_HISTORIES_H_
