// CUDA's streams, guards, properties, memory and error checks.
//
// The library has a CUDA runtime of its own, which shares the driver's contexts and streams with torch's. So it asks
// torch only for plain handles, whose layout does not depend on torch's CUDA version.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <kbuild/torch/context.h>

#include <mutex>

namespace kb::portable {

void* current_stream(int device);
void set_current_stream(void* stream, int device);
void* stream_from_pool(bool is_high_priority, int device);
void* allocate_on_cuda(size_t bytes);
void free_on_cuda(void* memory);

[[noreturn]] inline void fail_on_cuda(cudaError_t status) {
    (void)cudaGetLastError();  // or the next check would report it again
    fail(ErrorKind::Accelerator, std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace kb::portable

#define C10_CUDA_CHECK(expression)                                             \
    do {                                                                       \
        const cudaError_t kb_status = static_cast<cudaError_t>(expression);    \
        if (kb_status != cudaSuccess) ::kb::portable::fail_on_cuda(kb_status); \
    } while (0)
#define C10_CUDA_CHECK_WARN(expression)                                  \
    do {                                                                 \
        const cudaError_t kb_status = expression;                        \
        if (kb_status != cudaSuccess) {                                  \
            (void)cudaGetLastError();                                    \
            TORCH_WARN("CUDA warning: ", cudaGetErrorString(kb_status)); \
        }                                                                \
    } while (0)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK(expression) C10_CUDA_CHECK(expression)

namespace c10 {

struct DataPtr : std::unique_ptr<void, void (*)(void*)> {
    explicit DataPtr(void* memory = nullptr) : unique_ptr(memory, kb::portable::free_on_cuda) {}
    void* mutable_get() { return get(); }
    void clear() { reset(); }
};

namespace cuda {

inline DeviceIndex device_count() noexcept {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) (void)cudaGetLastError();
    return static_cast<DeviceIndex>(count);
}

inline DeviceIndex current_device() {
    int device = 0;
    C10_CUDA_CHECK(cudaGetDevice(&device));
    return static_cast<DeviceIndex>(device);
}

inline void set_device(DeviceIndex device) { C10_CUDA_CHECK(cudaSetDevice(device)); }
inline cudaError_t SetDevice(DeviceIndex device) { return cudaSetDevice(device); }
inline cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

class CUDAGuard {
  public:
    explicit CUDAGuard(DeviceIndex index) { set_index(index); }
    explicit CUDAGuard(Device device) { set_device(device); }
    void set_index(DeviceIndex index) { switch_.set(Device(kCUDA, index)); }
    void set_device(Device device) {
        TORCH_CHECK(device.is_cuda(), "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device.type());
        switch_.set(device);
    }
    void reset_device(Device device) { set_device(device); }
    Device current_device() const { return Device(kCUDA, cuda::current_device()); }

  protected:
    CUDAGuard() = default;
    kb::portable::DeviceSwitch switch_;
};

class OptionalCUDAGuard : CUDAGuard {
  public:
    OptionalCUDAGuard() {}
    explicit OptionalCUDAGuard(std::optional<Device> device) {
        if (device) set_device(*device);
    }
    explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) {
        if (index) set_index(*index);
    }
    using CUDAGuard::reset_device;
    using CUDAGuard::set_device;
    using CUDAGuard::set_index;
    void reset() { switch_.restore(); }
};

class CUDAStream {
  public:
    CUDAStream(void* stream, DeviceIndex device)
        : stream_(static_cast<cudaStream_t>(stream)), device_(device < 0 ? current_device() : device) {}
    cudaStream_t stream() const { return stream_; }
    operator cudaStream_t() const { return stream_; }
    DeviceIndex device_index() const { return device_; }
    Device device() const { return Device(kCUDA, device_); }
    bool operator==(const CUDAStream& other) const { return stream_ == other.stream_ && device_ == other.device_; }
    bool operator!=(const CUDAStream& other) const { return !(*this == other); }

    void synchronize() const {
        CUDAGuard guard(device_);
        C10_CUDA_CHECK(cudaStreamSynchronize(stream_));
    }
    bool query() const {
        CUDAGuard guard(device_);
        cudaError_t status = cudaStreamQuery(stream_);
        if (status != cudaErrorNotReady) C10_CUDA_CHECK(status);
        (void)cudaGetLastError();
        return status == cudaSuccess;
    }

  private:
    cudaStream_t stream_;
    DeviceIndex device_;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) {
    return CUDAStream(kb::portable::current_stream(device), device);
}
inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) { return CUDAStream(nullptr, device); }
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) { return CUDAStream(stream, device); }
inline CUDAStream getStreamFromPool(bool is_high_priority = false, DeviceIndex device = -1) {
    return CUDAStream(kb::portable::stream_from_pool(is_high_priority, device), device);
}
inline void setCurrentCUDAStream(CUDAStream stream) {
    kb::portable::set_current_stream(stream.stream(), stream.device_index());
}

class CUDAStreamGuard {
  public:
    explicit CUDAStreamGuard(CUDAStream stream)
        : device_(stream.device_index()), before_(getCurrentCUDAStream(stream.device_index())) {
        setCurrentCUDAStream(stream);
    }
    ~CUDAStreamGuard() { setCurrentCUDAStream(before_); }

  private:
    CUDAGuard device_;
    CUDAStream before_;
};

namespace CUDACachingAllocator {

inline void* raw_alloc(size_t bytes) { return kb::portable::allocate_on_cuda(bytes); }
inline void raw_delete(void* memory) { kb::portable::free_on_cuda(memory); }

struct CUDAAllocator {
    DataPtr allocate(size_t bytes) const { return DataPtr(raw_allocate(bytes)); }
    void* raw_allocate(size_t bytes) const { return kb::portable::allocate_on_cuda(bytes); }
    void raw_deallocate(void* memory) const { kb::portable::free_on_cuda(memory); }
};

inline CUDAAllocator* get() {
    static CUDAAllocator allocator;
    return &allocator;
}

}  // namespace CUDACachingAllocator
}  // namespace cuda
}  // namespace c10

namespace at::cuda {

inline bool is_available() { return device_count() > 0; }
inline int64_t getNumGPUs() { return device_count(); }

inline cudaDeviceProp* getDeviceProperties(DeviceIndex device) {
    struct Cached {
        std::once_flag once;
        cudaDeviceProp properties;
    };
    static const int count = device_count();
    static Cached* const devices = new Cached[count];
    if (device == -1) device = current_device();
    TORCH_CHECK(device >= 0 && device < count, "there is no CUDA device ", int(device));
    Cached& cached = devices[device];
    std::call_once(cached.once, [&] { C10_CUDA_CHECK(cudaGetDeviceProperties(&cached.properties, device)); });
    return &cached.properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(-1); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }

template <class T>
__host__ __device__ T ATenCeilDiv(T dividend, T divisor) {
    return (dividend + divisor - 1) / divisor;
}

}  // namespace at::cuda
