// The parts of DLPack 1.x that the stable ABI uses. A test compares them with torch's copy of the real header.
#pragma once

#include <stdint.h>

namespace kb::dlpack {

constexpr uint32_t major_version = 1;
constexpr int32_t cpu = 1, cuda = 2;

struct Tensor {
    char* data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct ExchangeApi {
    uint32_t major, minor;
    const ExchangeApi* prev_api;
    void* managed_tensor_functions[3];
    int (*dltensor_from_py_object_no_sync)(void* object, Tensor* tensor);
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace kb::dlpack
