// Running a launch's threads in groups, and the conditions under which a vectorised kernel may.
#pragma once

#include <kbuild/cpu/blocks.h>
#include <kbuild/cpu/simd.h>

#if KB_LANES == 16
#define KB_FOR_THIS_PROCESSOR(symbol) avx512_##symbol
#elif KB_LANES == 8
#define KB_FOR_THIS_PROCESSOR(symbol) avx2_##symbol
#else
#define KB_FOR_THIS_PROCESSOR(symbol) neon_##symbol
#endif

extern "C" void* aligned_alloc(__SIZE_TYPE__ alignment, __SIZE_TYPE__ size) noexcept;

namespace kb::simd { namespace {

// The memory from a tensor's first scalar to its last; none if it is absent or empty.
struct Reach {
    const View& tensor;
    uint64 scalars, bytes;
};

KB_NOINLINE inline Reach reach(const View& tensor, int scalar_size) {
    uint64 bytes = span_of(tensor, scalar_size);
    return {tensor, bytes / scalar_size, bytes};
}

// Offsets are ints, with room for those of lanes that are off.
KB_INLINE bool small(const Reach& reach) { return reach.scalars < 0x7f000000; }

// Along each axis. CUDA's limits leave only x room for more.
KB_INLINE bool threads_are_at_most(const CpuLaunch& launch, uint64 most) { return uint64(launch.grid.x) * launch.block.x <= most; }

KB_INLINE bool apart(const Reach& a, const Reach& b) {
    return a.tensor.data + a.bytes <= b.tensor.data || b.tensor.data + b.bytes <= a.tensor.data;
}

KB_NOINLINE inline bool apart_or_same(const Reach& a, const Reach& b) {
    return apart(a, b) || (a.bytes == b.bytes && is_same_view(a.tensor, b.tensor));
}

KB_INLINE bool has_stride(const View& tensor, int dimension, int bytes) {
    return !tensor.data || tensor.stride[dimension] == bytes;
}

KB_INLINE uint64 threads_for_each_worker(const CpuLaunch& launch) {
    Dim3 block = launch.block;
    return launch.queue ? launch.queue->count / launch.queue->workers * (block.x * block.y * block.z) : 0;
}

template <class T>
KB_INLINE T* allocate_lanes(uint64 count = 1, bool zeroed = false) {
    uint64 bytes = (count * sizeof(T) + 63) / 64 * 64;
    void* memory = ::aligned_alloc(64, bytes);
    return static_cast<T*>(memory && zeroed ? __builtin_memset(memory, 0, bytes) : memory);
}

// The same launch, with `axis` and x exchanged.
KB_INLINE CpuLaunch swapped(CpuLaunch launch, uint Dim3::*axis) {
    Dim3 grid = launch.grid, block = launch.block;
    launch.grid.x = grid.*axis, launch.grid.*axis = grid.x;
    launch.block.x = block.*axis, launch.block.*axis = block.x;
    return launch;
}

// The same blocks, made large enough for that many threads along an axis.
KB_INLINE void spread(CpuLaunch& launch, uint Dim3::*axis, int64 threads) {
    launch.block.*axis = (threads - 1) / launch.grid.*axis + 1;
}

KB_INLINE uint group_count(Dim3 block) { return (block.x + lanes - 1) / lanes * block.y * block.z; }

KB_INLINE bools first_lanes(uint count) { return lane_numbers() < int(count); }

// `thread` is the group's first, and its rank is the group's. A row has `width` threads.
template <class Body>
KB_INLINE void each_group(Thread& thread, uint width, Body body) {
    thread.rank = 0;
    for (uint z = 0; z < thread.block_size.z; z++) {
        for (uint y = 0; y < thread.block_size.y; y++) {
            for (uint x = 0; x < width; x += lanes, thread.rank++) {
                thread.index = {x, y, z};
                body();
            }
        }
    }
}

// Calls body(x) for one thread at a time. To the vector code, the lanes are then the first threads along x.
template <class Body>
KB_INLINE void each_thread(Thread& thread, uint width, Body body) {
    for (uint z = 0; z < thread.block_size.z; z++) {
        for (uint y = 0; y < thread.block_size.y; y++) {
            thread.index = {0, y, z};
            for (uint x = 0; x < width; x++) body(x);
        }
    }
}

// As `each_group`, but no group crosses the end of a segment. `start` gives a segment's length and its quotients.
template <class Start, class Body>
KB_INLINE void each_segment(Thread& thread, uint width, Start start, Body body) {
    for (uint z = 0; z < thread.block_size.z; z++) {
        for (uint y = 0; y < thread.block_size.y; y++) {
            for (uint x = 0, end; x < width; x = end) {
                thread.index = {x, y, z};
                const auto segment = start();
                for (end = x + kb::min(segment.at[0], width - x); x < end; x += lanes) {
                    thread.index.x = x;
                    body(segment, end);
                }
            }
        }
    }
}

// Calls body(width) for all of this worker's blocks. Those side by side are joined, up to `JoinedWidth` threads.
template <uint JoinedWidth, class Body>
KB_INLINE void each_block(const CpuLaunch& launch, int64 first, int64 last, Thread& thread, Body body) {
    const int64 most = kb::max(JoinedWidth / launch.block.x, 1u);
    do {
        thread.block_index = first_thread(launch, first).block_index;
        for (uint count; first < last; first += count) {
            count = JoinedWidth ? kb::min<int64>(kb::min(last - first, most), launch.grid.x - thread.block_index.x) : 1;
            body(count * launch.block.x);
            thread.block_index.x += count - 1;
            next_block(thread);
        }
    } while (launch.queue && take_blocks(*launch.queue, first, last));
}

} }  // namespace kb::simd
