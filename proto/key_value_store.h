#ifndef HVD_PROTO_KEY_VALUE_STORE_H_
#define HVD_PROTO_KEY_VALUE_STORE_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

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

}  // namespace hvd

#endif  // HVD_PROTO_KEY_VALUE_STORE_H_
