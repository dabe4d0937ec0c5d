// Counting and reversing the bits of 32- and 64-bit words.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

#ifdef __CUDACC__

KB_INLINE uint popcount(uint x) { return __popc(x); }
KB_INLINE uint popcount(uint64 x) { return __popcll(x); }
KB_INLINE uint bit_length(uint x) { return 32 - __clz(x); }
KB_INLINE uint bit_length(uint64 x) { return 64 - __clzll(x); }
KB_INLINE uint bit_reverse(uint x) { return __brev(x); }
KB_INLINE uint64 bit_reverse(uint64 x) { return __brevll(x); }

#else

KB_INLINE uint popcount(uint x) { return __builtin_popcount(x); }
KB_INLINE uint popcount(uint64 x) { return __builtin_popcountll(x); }
KB_INLINE uint bit_length(uint x) { return x ? 32 - __builtin_clz(x) : 0; }
KB_INLINE uint bit_length(uint64 x) { return x ? 64 - __builtin_clzll(x) : 0; }

KB_INLINE uint64 bit_reverse(uint64 x) {
    x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
    x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
    x = (x & 0x0f0f0f0f0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0f);
    return __builtin_bswap64(x);
}

KB_INLINE uint bit_reverse(uint x) { return uint(bit_reverse(uint64(x)) >> 32); }

#endif

}  // namespace kb
