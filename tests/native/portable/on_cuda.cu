// What kernels' files use: guards, streams, properties, memory, checks, packed accessors, half types and atomics.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <ATen/cuda/Atomic.cuh>

template <class T>
__global__ void add_rows(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T* sums) {
    gpuAtomicAdd(sums + threadIdx.x, x[blockIdx.x][threadIdx.x]);
}

torch::Tensor column_sums(const torch::Tensor& x) {
    const at::cuda::OptionalCUDAGuard guard(device_of(x));
    torch::Tensor sums = torch::zeros({x.size(1)}, x.options());
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "column_sums", [&] {
        add_rows<<<x.size(0), x.size(1), 0, at::cuda::getCurrentCUDAStream()>>>(
            x.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(), sums.data_ptr<scalar_t>());
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return sums;
}

// cases.cpp binds it.
struct Shared {
    int value;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("successor", [](const Shared& shared) { return Shared{shared.value + 1}; });
    m.def("parts_of_a_loop", [] {
        std::atomic<int> count = 0;
        at::parallel_for(0, 1000, 1, [&](int64_t, int64_t) { count++; });
        return count.load();
    });
    m.def("zeros", [](const torch::Tensor& x) { return at::zeros({2}, x.options()); });
    m.def("column_sums", column_sums);
    m.def("stream", [] { return reinterpret_cast<uintptr_t>(at::cuda::getCurrentCUDAStream().stream()); });
    m.def("processors", [] { return at::cuda::getCurrentDeviceProperties()->multiProcessorCount; });
    m.def("on_side_stream", [](const py::function& call) {
        at::cuda::CUDAStream side = at::cuda::getStreamFromPool();
        at::cuda::CUDAStreamGuard guard(side);
        return py::make_tuple(reinterpret_cast<uintptr_t>(side.stream()), call());
    });
    m.def("with_memory", [](size_t bytes, const py::function& call) {
        auto memory = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
        return call();
    });
}
