// Replicas: zeroed copies of a tensor that a launch's blocks add to in its place, so that no run of adds is long.
#pragma once

#include <kbuild/cuda/sums.h>

namespace kb {

// The host lays them along the last dimension, whose size is otherwise 1.
KB_INLINE View own_replica(const View& tensor) {
    View own = tensor;
    own.data += __umulhi(scrambled_block(), uint(tensor.size[max_rank - 1])) * uint(tensor.stride[max_rank - 1]);
    return own;
}

template <class T>
KB_INLINE T* in_thread_replica(T* place, const View& tensor) {
    uint block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    uint thread = block * blockDim.x * blockDim.y * blockDim.z + rank_in_block();
    return after_bytes(place, min(thread, uint(tensor.size[max_rank - 1]) - 1) * uint(tensor.stride[max_rank - 1]));
}

// With no tensor, each row of the grid leaves its total in the first replica that it read.
template <class T>
KB_INLINE void fold(const Replicas& replicas) {
    uint scalar = blockIdx.x * blockDim.x + threadIdx.x;
    if (scalar >= replicas.scalars) return;
    T total = 0;
#pragma unroll 8
    for (uint replica = blockIdx.y; replica < replicas.count; replica += gridDim.y)
        total += reinterpret_cast<const T*>(replicas.first + replica * replicas.pitch)[scalar];
    if (!replicas.tensor) reinterpret_cast<T*>(replicas.first + blockIdx.y * replicas.pitch)[scalar] = total;
    else add_without_drift(reinterpret_cast<T*>(replicas.tensor) + scalar, total);
}

}  // namespace kb

extern "C" __global__ void kb_fold_replicas(kb::Replicas replicas) {
    if (replicas.scalar_size == sizeof(float)) kb::fold<float>(replicas);
    else kb::fold<double>(replicas);
}
