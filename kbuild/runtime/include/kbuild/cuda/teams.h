// A team is the threads along x of a block: a power of two of a warp's lanes, or whole warps. All of it makes each call.
#pragma once

#include <kbuild/cuda/sums.h>

namespace kb {

KB_INLINE uint lanes_of_team() {
    return blockDim.x >= 32 ? full_warp : ((1u << blockDim.x) - 1) << (own_lane() & -blockDim.x);
}

KB_INLINE void team_barrier() {
    if (blockDim.x > 32) __syncthreads();
    else __syncwarp(lanes_of_team());
}

// A value that is given again changes no extreme, but must not count twice in a sum or a product.
template <class Combiner, class T>
KB_INLINE T counted(bool is_new, T value) {
    return is_new ? value : is_same<Combiner, Add> ? T(0) : is_same<Combiner, Mul> ? T(1) : value;
}

// Every lane gets the same bits.
template <class Combiner, class T>
KB_INLINE T over_team(T value) {
    if (blockDim.x < 32) {
        uint lanes = lanes_of_team();
#pragma unroll 1
        for (uint width = 1; width < blockDim.x; width *= 2)
            value = combine<Combiner>(value, from_word<T>(__shfl_xor_sync(lanes, to_word(value), width)));
        return value;
    }
    value = wave_reduce<Combiner>(full_warp, value);
    if (blockDim.x == 32) return value;
    __shared__ T partials[32];
    __syncthreads();
    if (own_lane() == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    if (blockDim.x <= 128) {
        value = combine<Combiner>(partials[0], partials[1]);
        if (blockDim.x > 64) value = combine<Combiner>(value, partials[2]);
        return blockDim.x > 96 ? combine<Combiner>(value, partials[3]) : value;
    }
    bool has_one = own_lane() < blockDim.x / 32;
    return wave_reduce<Combiner>(full_warp, counted<Combiner>(has_one, partials[has_one ? own_lane() : 0]));
}

// Each block gives its value, and each of its threads gets that of one block. They must all be running.
template <class = void>
KB_NOINLINE uint64 meet(uint64 value, volatile Meeting* meeting) {
    __shared__ uint round;
    if (threadIdx.x == 0) {
        // No block can be a whole round ahead, so the count tells the round, and two sets of values are enough.
        uint own = round = meeting->arrivals / gridDim.y;
        meeting->values[own % 2][blockIdx.y] = value;
        __threadfence();
        ::atomicAdd(const_cast<uint*>(&meeting->arrivals), 1u);
        while (meeting->arrivals < (own + 1) * gridDim.y) {}
        __threadfence();
    }
    __syncthreads();
    return meeting->values[round % 2][threadIdx.x < gridDim.y ? threadIdx.x : 0];
}

// For a team that may span the grid's y. There is then one of the `meetings` for each row.
template <class Combiner, class T>
KB_INLINE T over_team(T value, uint64 meetings) {
#pragma unroll 1
    for (bool is_last = gridDim.y == 1;; is_last = true) {
        value = over_team<Combiner>(value);
        if (is_last) return value;
        value = from_word<T>(Word<T>(meet(to_word(value), reinterpret_cast<Meeting*>(meetings) + blockIdx.x)));
        value = counted<Combiner>(threadIdx.x < gridDim.y, value);
    }
}

// The block's first team gets each lane's sums over all of its teams, and the others get zeros. The whole block calls.
template <class T, int N>
KB_INLINE Array<T, N> over_teams(Array<T, N> values) {
    if (blockDim.y == 1) return values;
    __shared__ T all[N * team_block_threads];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) {
        all[i * team_block_threads + rank_in_block()] = values.at[i];
        values.at[i] = 0;
    }
    __syncthreads();
#pragma unroll 1
    for (uint team = 0; team < blockDim.y && threadIdx.y == 0; team++) {
#pragma unroll
        for (int i = 0; i < N; i++) values.at[i] += all[i * team_block_threads + team * blockDim.x + threadIdx.x];
    }
    return values;
}

}  // namespace kb
