// The part of a generation's roster that one agent needs. Its size does not grow with the hosts, if
// they have equal numbers of ranks. Only the root's grows with names that do not count up.
#ifndef HVD_RENDEZVOUS_EXCERPT_H_
#define HVD_RENDEZVOUS_EXCERPT_H_

#include <memory>
#include <optional>

#include "proto/rendezvous.pb.h"
#include "rendezvous/generation.h"

namespace hvd::rendezvous {

// Does once what the excerpts of a generation have in common.
class ExcerptWriter {
 public:
  explicit ExcerptWriter(std::shared_ptr<const Generation> generation);

  wire::Notice NoticeFor(int host) const;

 private:
  std::shared_ptr<const Generation> generation_;
  wire::Notice::Excerpt layout_, names_;
  bool names_are_short_ = false;
};

// Empty if the excerpt is malformed. generation.h says which fields of other hosts are left out.
std::optional<Generation> ReadExcerpt(const wire::Notice::Excerpt& excerpt);

}  // namespace hvd::rendezvous

#endif  // HVD_RENDEZVOUS_EXCERPT_H_
