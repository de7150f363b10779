// The parts of DLPack's ABI, version 1, that we use. Debian's header predates the exchange table.
#ifndef PLUGINS_NATIVE_DLPACK_H_
#define PLUGINS_NATIVE_DLPACK_H_

#include <array>
#include <cstdint>

namespace hvd::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr char kCapsuleName[] = "dltensor";
inline constexpr char kExchangeCapsuleName[] = "dlpack_exchange_api";

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kPinnedCpu = 3 };
enum TypeCode : uint8_t { kInt = 0, kUint = 1, kFloat = 2, kBfloat = 4, kComplex = 5, kBool = 6 };

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes = 1;
  bool operator==(const DataType&) const = default;
};

// Indexed by hvd_dtype.
inline constexpr std::array<DataType, 15> kDataTypes = {{
    {kUint, 8},
    {kInt, 8},
    {kUint, 16},
    {kInt, 16},
    {kUint, 32},
    {kInt, 32},
    {kUint, 64},
    {kInt, 64},
    {kFloat, 16},
    {kBfloat, 16},
    {kFloat, 32},
    {kFloat, 64},
    {kBool, 8},
    {kComplex, 64},
    {kComplex, 128},
}};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  DataType dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};
static_assert(sizeof(Tensor) == 48);

struct ManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(ManagedTensor* self);
};

// What a tensor type offers as __dlpack_c_exchange_api__. Its functions return 0 on success.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* older;
  std::array<void*, 3> owning_conversions;
  int (*view)(void* object, Tensor* tensor);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace hvd::dlpack

#endif  // PLUGINS_NATIVE_DLPACK_H_
