// What the optimiser's CUDA variants are made of: wide accesses, and rows staged through shared memory.
#pragma once

#include <kbuild/common/atomic.h>
#include <kbuild/cuda/waves.h>

// Defined by the kernels that stage rows: a tile for each warp of a (32, 4) block.
extern __shared__ __align__(16) unsigned char kb_staging[];

namespace kb {

struct Read {};
struct ReadOnly {};  // nothing writes the tensor during the launch
struct Write {};
struct AddOwned {};  // no other thread accesses these elements

template <int bytes> struct Wide;
template <> struct Wide<1> { using Type = unsigned char; };
template <> struct Wide<2> { using Type = unsigned short; };
template <> struct Wide<4> { using Type = unsigned; };
template <> struct Wide<8> { using Type = ::uint2; };
template <> struct Wide<16> { using Type = ::uint4; };

template <class T, int constant>
KB_INLINE T* byte_at(const View& tensor, uint base) {
    return reinterpret_cast<T*>(tensor.data + int(base) + constant);
}

KB_INLINE uint address_bits(const View& tensor) { return uint(reinterpret_cast<uint64>(tensor.data)); }

template <int bytes>
KB_INLINE bool is_aligned(const void* address) {
    return uint(reinterpret_cast<uint64>(address)) % bytes == 0;
}

// N scalars at once. Unless `aligned` promises it, the address says whether that is possible.

template <class Verb, int N, bool aligned, class T>
KB_INLINE Array<T, N> move(const T* from, bool is_enabled = true) {
    using Whole = typename Wide<sizeof(T) * N>::Type;
    Array<T, N> values;
    Whole word;
    if (!is_enabled) {
        word = {};
    } else if (aligned || is_aligned<sizeof(Whole)>(from)) {
        auto whole = reinterpret_cast<const Whole*>(from);
        word = is_same<Verb, ReadOnly> ? __ldg(whole) : *whole;
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) values.at[i] = move<Verb, 1, true>(from + i).at[0];
        __builtin_memcpy(&word, &values, sizeof word);
    }
    // Unpacking inside the branch would wait there for the load, before the next one could start.
    __builtin_memcpy(&values, &word, sizeof word);
    return values;
}

template <int N>
KB_INLINE bool is_broadcast(const Array<uint, N>& steps) {
    uint any = 0;
#pragma unroll
    for (int i = 0; i < N; i++) any |= steps.at[i];
    return !any;
}

template <class T>
KB_INLINE T* after_bytes(T* first, uint step) { return (T*)((const char*)first + int(step)); }

// The same from a tensor that may have other strides. Then `steps` tell how many bytes on each scalar is.
template <int N, bool aligned, class T>
KB_INLINE Array<T, N> move_or_gather(bool is_dense, bool is_enabled, const T* from, const Array<uint, N>& steps, T otherwise) {
    using Whole = typename Wide<sizeof(T) * N>::Type;
    Array<T, N> values;
    Whole word;
    if (is_dense && (aligned || is_aligned<sizeof(Whole)>(from))) {
        word = __ldg(reinterpret_cast<const Whole*>(from));
    } else {
        T first = is_enabled ? move<ReadOnly, 1, true>(from).at[0] : otherwise;
#pragma unroll
        for (int i = 0; i < N; i++) values.at[i] = first;
        if (is_enabled && !is_broadcast(steps)) {
#pragma unroll
            for (int i = 1; i < N; i++) values.at[i] = move<ReadOnly, 1, true>(after_bytes(from, steps.at[i])).at[0];
        }
        __builtin_memcpy(&word, &values, sizeof word);
    }
    __builtin_memcpy(&values, &word, sizeof word);
    return values;
}

KB_INLINE View moved_to(View tensor, uint64 address) {
    tensor.data = reinterpret_cast<char*>(address);
    return tensor;
}

template <class T, int N>
KB_INLINE bool all_zero(const Array<T, N>& values) {
    bool zero = true;
#pragma unroll
    for (int i = 0; i < N; i++) zero &= bit_cast<Bits<T>>(values.at[i]) == 0;
    return zero;
}

template <class Verb, int N, bool aligned, class T>
KB_INLINE void move(T* to, Array<T, N> values) {
    using Whole = typename Wide<sizeof(T) * N>::Type;
    if (is_same<Verb, Add> && all_zero(values)) return;  // as gradients often are, on paths that were not taken
    if constexpr (is_same<Verb, AddOwned>) {
        Array<T, N> old = move<Read, N, aligned>(to);
#pragma unroll
        for (int i = 0; i < N; i++) values.at[i] = combine<Add>(old.at[i], values.at[i]);
        move<Write, N, aligned>(to, values);
    } else if (N > 1 && !aligned && !is_aligned<sizeof(Whole)>(to)) {
#pragma unroll
        for (int i = 0; i < N; i++) move<Verb, 1, true>(to + i, Array<T, 1>{{values.at[i]}});
    } else if constexpr (is_same<Verb, Write>) {
        Whole word;
        __builtin_memcpy(&word, &values, sizeof word);
        *reinterpret_cast<Whole*>(to) = word;
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201  // 12.0 adds no vectors
    } else if constexpr (is_same<T, float> && N == 4) {
        atomicAdd(reinterpret_cast<::float4*>(to), ::float4{values.at[0], values.at[1], values.at[2], values.at[3]});
    } else if constexpr (is_same<T, float> && N == 2) {
        atomicAdd(reinterpret_cast<::float2*>(to), ::float2{values.at[0], values.at[1]});
#endif
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) atomic<Add>(to + i, values.at[i]);
    }
}

// `value`, once `loaded` has arrived: a store to a line whose load is still on its way is several times slower.
template <class T>
KB_INLINE T after(T loaded, T value, const View& tensor) {
    Bits<T> nothing = Bits<T>(tensor.rank >> 8);  // zero, as the compiler cannot know
    return bit_cast<T>(Bits<T>(bit_cast<Bits<T>>(value) | (bit_cast<Bits<T>>(loaded) & nothing)));
}

KB_INLINE uint rank_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// A copy that nothing reads brings the line into the L1 cache; the prefetch instruction measured slower than none.
// Streams are fetched in order. Each thread has its own slots, and waits for its last copies, so that none race.
template <int stream>
KB_INLINE void prefetch(const void* address) {
#if __CUDA_ARCH__ >= 800
    __shared__ uint nowhere[max_block_threads];
    uint to = uint(__cvta_generic_to_shared(nowhere + rank_in_block()));
    if (stream == 0) asm volatile("cp.async.wait_all;");
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(reinterpret_cast<uint64>(address) & ~3ull));
#endif
}

// Into the L2 cache. No address faults.
KB_INLINE void fetch_ahead(const void* address, bool is_wanted) {
    if (is_wanted) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Each lane has a row of N scalars, and the warp's rows follow each other; or unless that is `sure`, they mostly do.
// The whole warp calls.

template <class T, int N>
struct Rows {
    static constexpr int per_word = 16 / sizeof(T);
    static constexpr int step = (N | per_word) & -(N | per_word);  // the most scalars that every row is aligned to

    KB_INLINE static T* tile() {
        uint bytes;
        asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
        return reinterpret_cast<T*>(kb_staging + bytes / tiled_block_warps * threadIdx.y);
    }

    KB_INLINE static bool follow(const T* first) {
        uint own = uint(reinterpret_cast<uint64>(first));
        return __all_sync(full_warp, own == __shfl_sync(full_warp, own, 0));
    }

    template <class From, class To>
    KB_INLINE static void copy_own(const T* from, T* to) {
#pragma unroll 1
        for (int i = 0; i < N; i++) move<To, 1, true>(to + i, move<From, 1, true>(from + i));
    }

    // Between the tile and the tensor, with neighbouring lanes at neighbouring addresses.
    template <class From, class To>
    KB_INLINE static void copy(const T* from, T* to, const T* in_tensor) {
        if (is_aligned<16>(in_tensor))
            copy_by<per_word, From, To>(from, to);
        else if constexpr (is_same<To, Add> && is_same<T, float>)
            add_by_words(from, to);
        else
            copy_by<1, From, To>(from, to);
    }

    // An atomic costs as much for one scalar as for a word, so only the two ends go singly.
    KB_INLINE static void add_by_words(const T* from, T* to) {
        int head = int(-uint(reinterpret_cast<uint64>(to)) % 16 / sizeof(T)), lane = threadIdx.x;
#pragma unroll 1
        for (int start = head + lane * per_word; start + per_word <= 32 * N; start += 32 * per_word)
            move<Add, per_word, true>(to + start, Array<T, per_word>{{from[start], from[start + 1], from[start + 2], from[start + 3]}});
        int end = lane < head ? lane : 32 * N - per_word + lane;
        if (lane < per_word) move<Add, 1, true>(to + end, Array<T, 1>{{from[end]}});
    }

    template <int width, class From, class To>
    KB_INLINE static void copy_by(const T* from, T* to) {
        constexpr int iterations = (N + width - 1) / width;
        Array<T, width> held[iterations], old[iterations];
        auto start = [](int iteration) { return (iteration * 32 + int(threadIdx.x)) * width; };
        auto exists = [&](int iteration) { return iteration < N / width || start(iteration) < 32 * N; };
#pragma unroll
        for (int iteration = 0; iteration < iterations; iteration++) {
            if (!exists(iteration)) continue;
            held[iteration] = move<From, width, true>(from + start(iteration));
            if constexpr (is_same<To, AddOwned>) old[iteration] = move<Read, width, true>(to + start(iteration));
        }
#pragma unroll
        for (int iteration = 0; iteration < iterations; iteration++) {
            if (!exists(iteration)) continue;
            if constexpr (is_same<To, AddOwned>) {
#pragma unroll
                for (int i = 0; i < width; i++)
                    held[iteration].at[i] = combine<Add>(old[iteration].at[i], held[iteration].at[i]);
                move<Write, width, true>(to + start(iteration), held[iteration]);
            } else {
                move<To, width, true>(to + start(iteration), held[iteration]);
            }
        }
    }
};

template <class Verb, int N, bool sure, class T>
KB_INLINE Array<T, N> stage(const T* row) {
    using R = Rows<T, N>;
    const T* first = row - threadIdx.x * N;
    __syncwarp();
    if (sure || R::follow(first)) R::template copy<Verb, Write>(first, R::tile(), first);
    else R::template copy_own<Verb, Write>(row, R::tile() + threadIdx.x * N);
    __syncwarp();
    Array<T, N> values;
#pragma unroll
    for (int i = 0; i < N; i += R::step) {
        auto part = move<Read, R::step, true>(R::tile() + threadIdx.x * N + i);
#pragma unroll
        for (int j = 0; j < R::step; j++) values.at[i + j] = part.at[j];
    }
    return values;
}

template <class Verb, int N, bool sure, class T>
KB_INLINE void stage(T* row, const Array<T, N>& values) {
    using R = Rows<T, N>;
    T* first = row - threadIdx.x * N;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; i += R::step) {
        Array<T, R::step> part;
#pragma unroll
        for (int j = 0; j < R::step; j++) part.at[j] = values.at[i + j];
        move<Write, R::step, true>(R::tile() + threadIdx.x * N + i, part);
    }
    __syncwarp();
    if (sure || R::follow(first)) R::template copy<Read, Verb>(R::tile(), first, first);
    else R::template copy_own<Read, Verb>(R::tile() + threadIdx.x * N, row);
    __syncwarp();  // another lane may have written what this one reads next
}

// A word from each lane of a whole warp. Where words that follow each other are not aligned, as in rows of an odd width,
// they are staged: a lane's own scalars would each be a separate write to the L2 cache.
template <class Verb, int N, class T>
KB_NOINLINE void stage_misaligned(T* row, typename Wide<16>::Type word) {
    Array<T, N> values;
    __builtin_memcpy(&values, &word, sizeof word);
    stage<Verb, N, false>(row, values);
}

template <class Verb, int N, class T>
KB_INLINE void move_or_stage(T* row, const Array<T, N>& values) {
    typename Wide<16>::Type word;
    __builtin_memcpy(&word, &values, sizeof word);
    if (__all_sync(full_warp, is_aligned<16>(row))) move<Verb, N, true>(row, values);
    else stage_misaligned<Verb, N>(row, word);
}

}  // namespace kb
