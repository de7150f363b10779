#ifndef HVD_PLATFORM_FORK_WITNESS_H_
#define HVD_PLATFORM_FORK_WITNESS_H_

#include <sys/types.h>
#include <unistd.h>

namespace hvd {

// Tells whether this process is a forked child of the one that made the object. That takes no
// system call since Linux 4.14, which can zero a page in the child.
class ForkWitness {
 public:
  ForkWitness();
  ForkWitness(const ForkWitness&) = delete;
  ForkWitness& operator=(const ForkWitness&) = delete;
  ~ForkWitness();

  bool in_child() const { return in_parent_ ? !*in_parent_ : getpid() != parent_; }

 private:
  const pid_t parent_;
  bool* in_parent_ = nullptr;
};

}  // namespace hvd

#endif  // HVD_PLATFORM_FORK_WITNESS_H_
