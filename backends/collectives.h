// What an agent needs from a back end: collectives between sites. A site is a host for tensors in
// host memory and a GPU for those in device memory; its ranks have already been merged.
#ifndef HVD_BACKENDS_COLLECTIVES_H_
#define HVD_BACKENDS_COLLECTIVES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "backends/payload.h"
#include "proto/types.h"

namespace hvd {

// Where back ends swap addresses. Keys are private to one generation of one job. Thread-safe.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;
  // Blocks until the key is set, or until Cancel().
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;
  // Fails every present and future call.
  virtual void Cancel() = 0;
};

// The sites of one process set.
struct Group {
  std::string name;          // The same on all its sites, and never reused within a generation.
  std::vector<int> sites;    // Indices among all sites of the back end, ascending.
  std::vector<int> weights;  // How many ranks each of them stands for.
  int position = 0;          // This site's index in `sites`.
};

// All sites of a group make the same calls in the same order, from one thread each, and get the
// same bits. Sites are named by their position in the group. After an error nothing works.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // In place. Average is for 16-bit floats alone: `data` is the mean over this site's ranks, and
  // becomes the mean over all. Adasum is not valid here.
  virtual absl::Status Allreduce(void* data, int64_t count, DType dtype, ReduceOp op) = 0;
  // For host memory, with the payload's own arithmetic. Leaves the result in its Wire().
  virtual absl::Status AllreducePayload(Payload& /*payload*/, int64_t /*units*/) {
    return absl::UnimplementedError("This back end carries no compressed tensors");
  }
  virtual absl::Status Broadcast(std::span<std::byte> data, int root) = 0;
  // Site i provides the bytes from offsets[i] to offsets[i + 1], and all get all.
  virtual absl::Status Allgather(std::byte* data, std::span<const int64_t> offsets) = 0;
  // One span for each site, possibly empty. Those at this site's own position are ignored.
  virtual absl::Status Alltoall(std::span<const std::span<std::byte>> sends,
                                std::span<const std::span<std::byte>> receives) = 0;
};

// One generation's connections between hosts. It must outlive what it opens.
class Backend {
 public:
  virtual ~Backend() = default;
  // Called by all sites of the group at the same point in their order of calls. It may block.
  virtual absl::StatusOr<std::unique_ptr<Collectives>> Open(const Group& group) = 0;
  // For a back end that has both: collectives up to this size take a tree, larger ones a ring. All
  // sites of a group must have the same at each call.
  virtual void SetTreeThreshold(int64_t /*bytes*/) {}
  // From any thread: makes the running call, and all later ones, fail within milliseconds.
  virtual void Abort() = 0;
};

}  // namespace hvd

#endif  // HVD_BACKENDS_COLLECTIVES_H_
