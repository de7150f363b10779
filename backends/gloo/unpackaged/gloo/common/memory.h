// Debian leaves this header out of libgloo-dev, though the TCP transport's headers include it. To
// derive from their classes, only this size must be right, and a test compares it with the
// library's.
#ifndef HVD_BACKENDS_GLOO_UNPACKAGED_GLOO_COMMON_MEMORY_H_
#define HVD_BACKENDS_GLOO_UNPACKAGED_GLOO_COMMON_MEMORY_H_

#include <memory>

namespace gloo {

template <typename T>
class NonOwningPtr;

template <typename T>
class WeakNonOwningPtr {
  std::weak_ptr<T> target_;
};

}  // namespace gloo

#endif  // HVD_BACKENDS_GLOO_UNPACKAGED_GLOO_COMMON_MEMORY_H_
