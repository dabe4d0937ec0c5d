// Running a kernel's blocks on the CPU.
#pragma once

#include <kbuild/common/scalar.h>

#define KB_IN_PLACE __attribute__((always_inline))  // of a lambda

namespace kb {

struct Races;
class Remainders;

struct Thread {
    Dim3 index, block_index, block_size, grid_size;
    uint rank;  // in its block, x first
    Fault* fault;
    void* shared;
    Races* races;  // in a checked build
    Remainders* remainders;  // if the kernel adds to sums
    void* escape;  // where a failed check jumps to
};

KB_INLINE Thread first_thread(const CpuLaunch& launch, int64 block) {
    Dim3 grid = launch.grid;
    Dim3 index = {uint(block % grid.x), uint(block / grid.x % grid.y), uint(block / grid.x / grid.y)};
    return {{}, index, launch.block, grid, 0, launch.fault, nullptr, nullptr, nullptr, nullptr};
}

KB_INLINE uint global_index(const Thread& thread, uint Dim3::*axis) {
    return thread.block_index.*axis * thread.block_size.*axis + thread.index.*axis;
}

// Workers take blocks as they become free, since blocks often differ in cost. They take long ranges first, so that
// each mostly stays in its own part of memory.
KB_INLINE bool take_blocks(const BlockQueue& queue, int64& first, int64& last) {
    int64 share = max(queue.fewest, (queue.count - __atomic_load_n(queue.next, __ATOMIC_RELAXED)) / (4 * queue.workers));
    first = __atomic_fetch_add(queue.next, share, __ATOMIC_RELAXED);
    last = min(first + share, queue.count);
    return first < last;
}

// A kernel's form for one instruction set. False, with nothing done, if the launch does not meet its conditions.
using VectorKernel = bool(const CpuLaunch& launch, int64 first, int64 last);
#define KB_IF_BUILT __attribute__((weak, visibility("hidden")))

KB_INLINE bool ran_in_lanes([[maybe_unused]] VectorKernel* avx2, [[maybe_unused]] VectorKernel* avx512,
                            [[maybe_unused]] VectorKernel* neon, [[maybe_unused]] const CpuLaunch& launch,
                            [[maybe_unused]] int64 first, [[maybe_unused]] int64 last) {
    if (launch.is_unproved) return false;
#if defined(__aarch64__)
    if (neon) return neon(launch, first, last);
#elif defined(__x86_64__)
    // Every processor with the first of each pair has the other extensions that the build asks for.
    if (avx512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return avx512(launch, first, last);
    if (avx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2(launch, first, last);
#endif
    return false;
}

KB_INLINE void next_block(Thread& thread) {
    Dim3& index = thread.block_index;
    if (++index.x < thread.grid_size.x) return;
    index.x = 0;
    if (++index.y < thread.grid_size.y) return;
    index.y = 0;
    index.z++;
}

template <class Body>
KB_INLINE void each_thread(Thread& thread, Body body) {
    const Dim3 size = thread.block_size;
    // Tells the vectoriser that ranks do not wrap. A launch rejects larger blocks.
    if (size.x > max_block_threads) __builtin_unreachable();
    uint16 row = 0;
    for (uint z = 0; z < size.z; z++) {
        for (uint y = 0; y < size.y; y++, row += size.x) {
            for (uint x = 0; x < size.x; x++) {
                thread.index = {x, y, z};
                thread.rank = row + x;
                body();
            }
        }
    }
}

template <class T> KB_INLINE T& shared(const Thread& thread) { return *static_cast<T*>(thread.shared); }

// A block's state may be larger than a worker's stack.
template <class T> KB_INLINE T* allocate() { return static_cast<T*>(__builtin_malloc(sizeof(T))); }
template <class T> KB_INLINE T* allocate_zeroed() { return static_cast<T*>(__builtin_calloc(1, sizeof(T))); }

// Whether the caller is the first to find a fault, and so should describe it.
inline bool claim(Fault* fault, Fault::Kind kind) {
    int none = Fault::none;
    return __atomic_compare_exchange_n(&fault->kind, &none, kind, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

KB_INLINE bool got_memory(const CpuLaunch& launch, bool allocated) {
    if (!allocated) claim(launch.fault, Fault::out_of_memory);
    return allocated;
}

}  // namespace kb
