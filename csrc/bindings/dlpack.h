// The parts of the DLPack ABI (version 1) that reading a capsule needs.
#pragma once

#include <cstdint>

namespace pyshard::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };
constexpr uint64_t kReadOnly = 1;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means compact and row-major.
  uint64_t byte_offset;
};

// In a capsule named "dltensor_versioned". One named "dltensor" begins with the Tensor itself.
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

}  // namespace pyshard::dlpack
