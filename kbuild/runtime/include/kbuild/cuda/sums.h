// How the optimiser's CUDA variants sum: over a warp, in a block's table, and in replicas of a tensor.
#pragma once

#include <kbuild/cuda/spans.h>

namespace kb {

// The value of the lane `distance` above; zero where there is none. The whole warp calls.
template <int distance, class T>
KB_INLINE T from_lane(T value) {
    uint lane = threadIdx.x + distance;
    T found = __shfl_sync(~0u, value, lane);
    return lane < 32 ? found : T(0);
}

// The lanes that happen to be here together, if they all have these keys; else only this one.
template <class... Keys>
KB_INLINE uint peers_with(Keys... keys) {
    uint here = __activemask();
    [[maybe_unused]] int unused;
    return (here & ... & __match_all_sync(here, keys, &unused)) ? here : 1u << own_lane();
}

KB_INLINE bool leads(uint peers) { return (peers & -peers) == 1u << own_lane(); }

KB_INLINE uint lanes_here() { return __activemask(); }
KB_INLINE uint lanes_with(uint here, bool terms) { return __ballot_sync(here, terms); }

// A lane that has no terms takes the key of one that has, so that it can join in with zeros.
KB_INLINE uint adopt(uint here, uint users, uint key) {
    return __shfl_sync(here, key, users >> own_lane() & 1 ? own_lane() : __ffs(users) - 1);
}

// nvcc would make a branch of `?:`, with a copy of the following shuffles in each arm, and so split the warp.
template <class T>
KB_INLINE T by_sign(int sign, T if_natural, T if_negative) {
    Word<T> chosen, one = to_word(if_natural), other = to_word(if_negative);
    if constexpr (sizeof chosen == 4) asm("slct.b32.s32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(one), "r"(other), "r"(sign));
    else asm("slct.b64.s32 %0, %1, %2, %3;" : "=l"(chosen) : "l"(one), "l"(other), "r"(sign));
    return from_word<T>(chosen);
}

// The same value, which nvcc then keeps in a register, and does not work out again where it is used.
template <class T>
KB_INLINE T pinned(T value) {
    Word<T> word = to_word(value);
    if constexpr (sizeof word == 4) asm volatile("mov.b32 %0, %0;" : "+r"(word));
    else asm volatile("mov.b64 %0, %0;" : "+l"(word));
    return from_word<T>(word);
}

// nvcc cannot tell what memory a pinned pointer is to, and would test that at each atomic.
template <class T>
KB_INLINE T* in_tensor(T* start, uint offset) {
    T* place = after_bytes(start, offset);
    __builtin_assume(__isGlobal(place));
    return place;
}

// Lane i gets the warp's total of term i. Partners share out the terms in each round, so all take about N shuffles.
template <int distance = 1, class T, int N>
KB_INLINE T sum_each(const Array<T, N>& terms, uint lanes = full_warp) {
    if constexpr (distance == 32) {
        return terms.at[0];
    } else {
        int upper = int(own_lane() * (0x80000000u / distance));  // that bit, as the sign
        Array<T, (N + 1) / 2> kept;
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            T even = terms.at[i], odd = terms.at[i + 1 < N ? i + 1 : i];
            kept.at[i / 2] = combine<Add>(by_sign(upper, even, odd), __shfl_xor_sync(lanes, by_sign(upper, odd, even), distance));
        }
        return sum_each<2 * distance>(kept, lanes);
    }
}

// The lowest of the peers gets the totals.
template <class T, int N>
KB_INLINE Array<T, N> sum_over(uint peers, Array<T, N> values) {
    // In each round, every second lane that is left takes the terms of the next.
    uint lane = own_lane(), rank = __popc(peers & ((1u << lane) - 1)), above = peers & (~1u << lane);
    for (uint left = __popc(peers); left > 1; left = (left + 1) / 2, rank /= 2) {
        int next = __ffs(above) - 1;
#pragma unroll
        for (int i = 0; i < N; i++) {
            T theirs = __shfl_sync(peers, values.at[i], next);
            if (above) values.at[i] = combine<Add>(values.at[i], theirs);
        }
        above &= ~__ballot_sync(peers, rank & 1);
    }
    return values;
}

// A sum that nothing went into may have an address that nothing was meant to access.
template <class T>
KB_INLINE void add_unless_zero(T* place, T value) {
    if (value != T(0)) atomic<Add>(place, value);
}

// Adds each term at its distance in bytes from `first`, in shared memory. Lanes with one address first sum theirs.
template <int... distances, class T, int N>
KB_INLINE void add_together(T* first, const Array<T, N>& terms) {
    uint here = __activemask(), place = uint(uint64(first)), index = 0;
    char* base = reinterpret_cast<char*>(first);
    // Where a thread runs four of the user's, each eighth lane starts another of their warps, and those often add alike.
    if (N == 4 && here != full_warp && here == (here << 8 | here >> 24) && __all_sync(here, place == __shfl_sync(here, place, own_lane() + 8))) {
        T total = sum_each<8>(terms, here);
        int own = 0;
        ((own = own_lane() / 8 == index++ ? distances : own), ...);
        return add_unless_zero(reinterpret_cast<T*>(base + own), total);
    }
    uint peers = __match_any_sync(here, place);
    if (peers == full_warp) {
        T total = sum_each(terms);
        int own = 0;
        ((own = own_lane() == index++ ? distances : own), ...);
        if (own_lane() < N) add_unless_zero(reinterpret_cast<T*>(base + own), total);
        return;
    }
    Array<T, N> totals = sum_over(peers, terms);
    if (leads(peers)) (add_unless_zero(reinterpret_cast<T*>(base + distances), totals.at[index++]), ...);
}

// The terms of several positions, with `C` each, at those steps in bytes from `first`. If the tensor `is_across`, it
// has one slice for a whole row of positions.
template <int C, class T, int N>
KB_NOINLINE void add_held(T* first, Array<uint, N> steps, Array<T, N> terms, bool is_across) {
    constexpr int per_word = 16 / sizeof(T);
    bool is_dense = true;
#pragma unroll
    for (int i = 0; i < N; i++) is_dense &= steps.at[i] == i * sizeof(T);
    if (all_zero(terms)) return;
    if (is_across) {
        Array<T, C> totals;
#pragma unroll
        for (int i = 0; i < N; i++) totals.at[i % C] = i < C ? terms.at[i] : totals.at[i % C] + terms.at[i];
        uint peers = __match_any_sync(__activemask(), uint(uint64(first)));
        if (peers != full_warp) totals = sum_over(peers, totals);
#pragma unroll
        for (int i = 0; i < C; i++) {
            if (peers == full_warp) totals.at[i] = wave_reduce<Add>(full_warp, totals.at[i]);
            if (leads(peers)) add_unless_zero(after_bytes(first, steps.at[i]), totals.at[i]);
        }
    } else if (N % per_word == 0 && is_dense && is_aligned<16>(first)) {
#pragma unroll
        for (int i = 0; i + per_word <= N; i += per_word) {
            Array<T, per_word> word;
#pragma unroll
            for (int j = 0; j < per_word; j++) word.at[j] = terms.at[i + j];
            move<Add, per_word, true>(first + i, word);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) add_unless_zero(after_bytes(first, steps.at[i]), terms.at[i]);
    }
}

// Neighbouring blocks get values that are spread evenly over all 32 bits.
KB_INLINE uint scrambled_block() { return (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) * 0x9E3779B9u; }

// Equal terms would all be rounded the same way, so a long sum of them would drift. This gives one unit in the last
// place of `before + term`, as often as makes up for what rounding takes from that; and otherwise zero.
template <class T>
KB_INLINE T against_drift(T before, T term, uint random) {
    if constexpr (!is_float<T>) {
        return 0;
    } else {
        T sum = Add::of(before, term), lost = lost_in(sum, before, term);
        T unit = bit_cast<T>(bit_cast<Bits<T>>(sum) + 1) - sum;
        bool is_due = abs(term) < abs(before) && abs(lost) > abs(unit) * (T(random) * T(0x1p-32));
        return is_due ? ::copysign(unit, lost) : T(0);
    }
}

template <class T>
KB_INLINE void add_without_drift(T* place, T term) {
    if (term != T(0)) add_unless_zero(place, against_drift(atomic<Add>(place, term), term, scrambled_block()));
}

// A block's own copy of a small tensor, laid out as that is. Returns how many of its scalars are used; 0 if too few.
template <class T, int N>
KB_INLINE uint open_table(Array<T, N>* table, const View& tensor) {
    uint last = 0;
#pragma unroll
    for (int dimension = 0; dimension < max_rank; dimension++)
        if (dimension < tensor.rank) last += (uint(tensor.size[dimension]) - 1) * uint(tensor.stride[dimension]);
    uint count = tensor.data && last < sizeof *table ? last / sizeof(T) + 1 : 0;
    for (uint i = rank_in_block(); i < count; i += blockDim.x * blockDim.y * blockDim.z) table->at[i] = T(0);
    __syncthreads();
    return count;
}

// A second atomic against drift would be slow here. A look at the sum serves instead, as only its exponent matters.
template <int constant, bool may_drift, class T, int N>
KB_INLINE void add_to_table(Array<T, N>* table, uint base, T term) {
    if (term == T(0)) return;
    T* place = reinterpret_cast<T*>(reinterpret_cast<char*>(table) + (base + constant));
    if (!may_drift) return void(atomic<Add>(place, term));
    T seen = peek(place);
    uint mixed = uint(bit_cast<Bits<T>>(seen)) * 0x85EBCA6Bu + scrambled_block();
    uint random = (mixed ^ mixed >> 15) * 0xC2B2AE35u + own_lane() * 0x9E3779B9u;
    atomic<Add>(place, Add::of(term, against_drift(seen, term, random)));
}

template <class T, int N>
KB_INLINE void close_table(Array<T, N>* table, const View& tensor, uint count) {
    __syncthreads();
    for (uint i = rank_in_block(); i < count; i += blockDim.x * blockDim.y * blockDim.z)
        add_without_drift(reinterpret_cast<T*>(tensor.data) + i, table->at[i]);
}

}  // namespace kb
