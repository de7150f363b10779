// What the seeds of several targets are made of.
#ifndef HVD_TESTS_FUZZ_SAMPLES_H_
#define HVD_TESTS_FUZZ_SAMPLES_H_

#include <memory>
#include <vector>

#include "proto/request.h"

namespace hvd::fuzz {

// A valid request of each kind.
inline std::vector<RequestPtr> SampleRequests() {
  std::vector<RequestPtr> requests;
  for (int number = 0; number < kKindCount; ++number) {
    const auto kind = static_cast<Kind>(number);
    Request request{.name = NameOf(kind), .recurs = true};
    request.signature.kind = kind;
    if (TraitsOf(kind).has_tensors) request.signature.tensors = {{DType::kFloat32, {1, 300}}};
    if (TraitsOf(kind).has_shares) request.signature.values = {0, 100, 1, 200};
    if (TraitsOf(kind).concerns_sets) {
      request.name = "process_set";
      request.signature.values = {1};
    }
    requests.push_back(std::make_shared<Request>(std::move(request)));
  }
  return requests;
}

// The row counts that `senders` members of a set give for `request`.
inline std::vector<int64_t> SampleRows(const Request& request, int senders, int members) {
  return std::vector<int64_t>(senders * request.signature.RowsPerMember(members), 2);
}

}  // namespace hvd::fuzz

#endif  // HVD_TESTS_FUZZ_SAMPLES_H_
