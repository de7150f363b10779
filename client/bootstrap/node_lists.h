// The compressed lists of nodes that launchers leave in the environment.
#ifndef HVD_CLIENT_BOOTSTRAP_NODE_LISTS_H_
#define HVD_CLIENT_BOOTSTRAP_NODE_LISTS_H_

#include <string>

#include "absl/strings/string_view.h"

namespace hvd {

// For "rack[1-2]n[08,15],gpu3", returns "rack1n08".
std::string FirstSlurmNode(absl::string_view list);

// Open MPI lists mpirun's own node first. For "head,gpu[2:7-9,12].lan@0(5)", where 2 is the width
// of the numbers, returns "gpu07.lan". Empty if the list has no second node, or is malformed.
std::string SecondOpenMpiNode(absl::string_view list);

}  // namespace hvd

#endif  // HVD_CLIENT_BOOTSTRAP_NODE_LISTS_H_
