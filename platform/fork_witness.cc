#include "platform/fork_witness.h"

#include <sys/mman.h>

namespace hvd {

ForkWitness::ForkWitness() : parent_(getpid()) {
  void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return;
  if (madvise(page, 1, MADV_WIPEONFORK) != 0) {
    munmap(page, 1);
    return;
  }
  in_parent_ = static_cast<bool*>(page);
  *in_parent_ = true;
}

ForkWitness::~ForkWitness() {
  if (in_parent_) munmap(in_parent_, 1);
}

}  // namespace hvd
