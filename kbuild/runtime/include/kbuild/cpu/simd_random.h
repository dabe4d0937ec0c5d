// `kb::philox` of common/random.h, in every lane at once.
#pragma once

#include <kbuild/cpu/simd.h>

namespace kb::simd { namespace {

using Pairs = Vector<uint64, lanes / 2>;

// Each pair's low lane times the factor, in 64 bits.
KB_INLINE Pairs low_lanes_times(Pairs x, uint factor) {
#if KB_LANES == 4
    return (x & 0xffffffffu) * factor;
#else
    asm("vpmuludq %2, %1, %0" : "=" KB_REGISTER(x) : KB_REGISTER(x), KB_REGISTER(splat(factor)));
    return x;
#endif
}

KB_INLINE uint32s high_halves(uint32s x, uint factor) {
    Pairs even = low_lanes_times(Pairs(x), factor), odd = low_lanes_times(Pairs(x) >> 32, factor);
    return uint32s(even >> 32 | (odd & ~uint64(0xffffffffu)));
}

template <class Words>
KB_INLINE uint32s philox(Words given_key, Words given_position, Words draw) {
    uint64s key = convert<uint64>(given_key), position = convert<uint64>(given_position);
    uint32s x = convert<uint>(draw), y{}, z = convert<uint>(position >> 2), w = convert<uint>(position >> 34);
    uint32s low = convert<uint>(key), high = convert<uint>(key >> 32), word = convert<uint>(position);
    KB_UNROLL
    for (int round = 0; round < 10; round++, low += 0x9E3779B9u, high += 0xBB67AE85u) {
        uint32s first = x, second = z;
        x = high_halves(second, 0xCD9E8D57u) ^ y ^ low;
        y = second * 0xCD9E8D57u;
        z = high_halves(first, 0xD2511F53u) ^ w ^ high;
        w = first * 0xD2511F53u;
    }
    return (word & 1) != 0 ? ((word & 2) != 0 ? w : y) : ((word & 2) != 0 ? z : x);
}

} }  // namespace kb::simd
