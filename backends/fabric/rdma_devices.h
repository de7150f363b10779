#ifndef HVD_BACKENDS_FABRIC_RDMA_DEVICES_H_
#define HVD_BACKENDS_FABRIC_RDMA_DEVICES_H_

#include <set>
#include <string>

namespace hvd::fabric {

// The kernel's RDMA devices that have an active port. It needs no libfabric.
std::set<std::string> ActiveRdmaDevices();

}  // namespace hvd::fabric

#endif  // HVD_BACKENDS_FABRIC_RDMA_DEVICES_H_
