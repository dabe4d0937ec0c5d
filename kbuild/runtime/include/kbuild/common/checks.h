// Bounds checks, for checked builds.
#pragma once

#ifdef __CUDACC__
#include <kbuild/common/scalar.h>
#else
#include <kbuild/cpu/blocks.h>
#endif

namespace kb {

// Where a tensor access goes when it is out of bounds. Global memory, since atomics work there.
#ifdef __CUDACC__
__device__ __align__(32) char spare_bytes[32];
#else
alignas(32) inline char spare_bytes[32];
#endif

template <class T>
KB_INLINE T* spare() {
    static_assert(sizeof(T) <= sizeof spare_bytes);
    return reinterpret_cast<T*>(spare_bytes);
}

KB_INLINE void describe(Fault* fault, int site, int dimension, int64 index, int64 size, Dim3 block, Dim3 thread) {
    fault->site = site;
    fault->dimension = dimension;
    fault->index = index;
    fault->size = size;
    fault->block = block;
    fault->thread = thread;
}

#ifdef __CUDACC__

KB_NOINLINE void out_of_bounds(Fault* fault, int site, int dimension, int64 index, int64 size) {
    if (::atomicCAS(&fault->kind, int(Fault::none), int(Fault::out_of_bounds)) != Fault::none) return;
    Dim3 block = {blockIdx.x, blockIdx.y, blockIdx.z}, thread = {threadIdx.x, threadIdx.y, threadIdx.z};
    describe(fault, site, dimension, index, size, block, thread);
}

#else

[[gnu::cold]] inline void out_of_bounds(const Thread& thread, int site, int dimension, int64 index, int64 size) {
    if (claim(thread.fault, Fault::out_of_bounds))
        describe(thread.fault, site, dimension, index, size, thread.block_index, thread.index);
}

#endif

template <class Context>
KB_INLINE bool check_index(const Context& context, int site, int dimension, int64 index, int64 size) {
    if (uint64(index) < uint64(size)) return true;
    out_of_bounds(context, site, dimension, index, size);
    return false;
}

}  // namespace kb
