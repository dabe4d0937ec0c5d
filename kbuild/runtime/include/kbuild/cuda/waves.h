// Wave ops on CUDA. Every lane of `mask` makes the call, and no other lane's value is read.
//
// Values combine as a binary tree over lane numbers, from which absent lanes are left out: first lanes 0 and 1, 2 and 3
// and so on, then pairs of those. The CPU does the same, so floats come out the same to the last bit.
#pragma once

#include <kbuild/common/combiners.h>

namespace kb {

constexpr uint full_warp = 0xffffffff;

KB_INLINE uint own_lane() {
    uint lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

template <class T> KB_INLINE Word<T> to_word(T value) { return bit_cast<Bits<T>>(value); }
template <class T> KB_INLINE T from_word(Word<T> word) { return bit_cast<T>(Bits<T>(word)); }

template <class T>
KB_INLINE uint wave_match(uint mask, T value) {
    return __match_any_sync(mask, to_word(value));
}

// A lane that asks for an absent one gets its own value.
template <class T>
KB_INLINE T wave_read(uint mask, T value, uint source) {
    source %= 32;
    return from_word<T>(__shfl_sync(mask, to_word(value), mask >> source & 1 ? source : own_lane()));
}

// Returns the total, and calls joined(total of the lower half) at each step where this lane is in the upper half.
template <class Combiner, class T, class Joined>
KB_INLINE T combine_lanes(uint mask, T total, Joined joined, uint lanes = 32) {
    uint lane = own_lane();
    if (mask == full_warp) {
#pragma unroll
        for (uint width = 1; width < lanes; width *= 2) {
            T other = from_word<T>(__shfl_xor_sync(full_warp, to_word(total), width));
            if (lane & width) joined(other);
            total = combine<Combiner>(total, other);
        }
        return total;
    }
#pragma unroll
    for (uint width = 1; width < lanes; width *= 2) {
        // Each lane of the neighbouring run holds that run's total, so any that is present will do.
        uint neighbours = mask & ((1u << width) - 1) << ((lane ^ width) & ~(width - 1));
        T other = from_word<T>(__shfl_sync(mask, to_word(total), neighbours ? __ffs(neighbours) - 1 : lane));
        if (neighbours) {
            if (lane & width) joined(other);
            total = combine<Combiner>(total, other);
        }
    }
    return total;
}

template <class Combiner, class T>
KB_INLINE T wave_reduce(uint mask, T value) {
#if __CUDA_ARCH__ >= 800
    constexpr bool native = is_same<T, int> || is_same<T, uint>;
    if constexpr (native && is_same<Combiner, Add>) return __reduce_add_sync(mask, value);
    else if constexpr (native && is_same<Combiner, Min>) return __reduce_min_sync(mask, value);
    else if constexpr (native && is_same<Combiner, Max>) return __reduce_max_sync(mask, value);
    else if constexpr (native && is_same<Combiner, And>) return T(__reduce_and_sync(mask, uint(value)));
    else if constexpr (native && is_same<Combiner, Or>) return T(__reduce_or_sync(mask, uint(value)));
    else if constexpr (native && is_same<Combiner, Xor>) return T(__reduce_xor_sync(mask, uint(value)));
    else
#endif
    return combine_lanes<Combiner>(mask, value, [](T) {});
}

// Over each run of `width` lanes.
template <class Combiner, class T>
KB_INLINE T group_reduce(uint mask, T value, uint width) {
    uint own = mask & ((1u << width) - 1) << (own_lane() & -width);
    if (mask != full_warp) return combine_lanes<Combiner>(own, value, [](T) {}, width);
    return combine_lanes<Combiner>(full_warp, value, [](T) {}, width);
}

template <class Combiner, class T>
KB_INLINE T wave_prefix(uint mask, T value) {
    T prefix = identity<Combiner, T>();
    combine_lanes<Combiner>(mask, value, [&](T below) { prefix = combine<Combiner>(below, prefix); });
    return prefix;
}

}  // namespace kb
