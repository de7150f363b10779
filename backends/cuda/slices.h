// Plans a reduction for which NCCL only carries bytes, and our own kernel does the arithmetic.
//
// A team is some sites that cut a range of the data into one slice for each. To reduce, each member
// gathers its slice from all the others. To share, it sends them the result. In the first round the
// sites of each host are a team for all the data. In the second, each site reduces its slice
// further in teams that have one site of every host. Then the rounds share, the second one first.
// So each of H hosts sends 2 (H - 1) / H times the data, which is no more than in a ring.
#ifndef HVD_BACKENDS_CUDA_SLICES_H_
#define HVD_BACKENDS_CUDA_SLICES_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "window/collectives.h"

namespace hvd::cuda {

// Slices start at multiples of 16 bytes, which keeps the kernel on its wide path.
constexpr int64_t AlignSlice(int64_t bytes) { return (bytes + 15) / 16 * 16; }

struct Team {
  struct Member {
    int site;
    std::span<std::byte> slice;  // May be empty.
  };
  std::vector<Member> members;
  std::span<std::byte> own;  // This site's slice.
};

// The teams that this site is in. Two sites find the teams that they share in the same order.
struct Round {
  std::vector<Team> teams;
  std::vector<int> weights;  // How many ranks each member stands for, the same in all the teams.
};

class Slicer {
 public:
  // `hosts` is as in CommunicatorOptions.
  Slicer(const Group& group, std::span<const int> hosts);

  int host_count() const { return static_cast<int>(hosts_.size()); }
  // Leaves out a round whose teams would have one member.
  std::vector<Round> Plan(std::span<std::byte> data) const;
  // For a reduce-scatter, in which site i gets slices[i] and nothing is shared. Each slice has one
  // collector on each host, which is its own site on that site's host. A host's sites are a team
  // for it in the first round, and its collectors in the second. So a slice leaves a host once.
  std::vector<Round> PlanScatter(std::span<const std::span<std::byte>> slices) const;

 private:
  struct Host {
    std::vector<int> sites, weights;
  };

  const int position_;
  std::vector<Host> hosts_;
  int own_host_ = 0;
  int64_t columns_ = 0;  // How many sites the largest host has.
};

}  // namespace hvd::cuda

#endif  // HVD_BACKENDS_CUDA_SLICES_H_
