// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
// Four neighbouring positions share one counter, and take a word of its result each.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

using Draws = Array<uint, 8>;  // the four words, then the halves of the key and of the group that they are for

KB_INLINE Draws draws_for(uint64 key, uint64 position, uint64 draw) {
    uint64 group = position >> 2;
    uint x = uint(draw), y = 0, z = uint(group), w = uint(group >> 32), low = uint(key), high = uint(key >> 32);
    for (int round = 0; round < 10; round++, low += 0x9E3779B9u, high += 0xBB67AE85u) {
        uint64 first = uint64(x) * 0xD2511F53u, second = uint64(z) * 0xCD9E8D57u;
        x = uint(second >> 32) ^ y ^ low;
        y = uint(second);
        z = uint(first >> 32) ^ w ^ high;
        w = uint(first);
    }
    return {{x, y, z, w, uint(key), uint(key >> 32), uint(group), uint(group >> 32)}};
}

// The same, but without the work if `last`, which is for the same draw, already has them.
KB_INLINE Draws draws_after(const Draws& last, uint64 key, uint64 position, uint64 draw) {
    uint64 group = position >> 2;
    if (last.at[4] == uint(key) && last.at[5] == uint(key >> 32) && last.at[6] == uint(group) && last.at[7] == uint(group >> 32))
        return last;
    return draws_for(key, position, draw);
}

KB_INLINE uint word_of(const Draws& draws, uint64 position) {
    uint even = position & 2 ? draws.at[2] : draws.at[0], odd = position & 2 ? draws.at[3] : draws.at[1];
    return position & 1 ? odd : even;
}

KB_INLINE uint philox(uint64 key, uint64 position, uint64 draw) { return word_of(draws_for(key, position, draw), position); }

}  // namespace kb
