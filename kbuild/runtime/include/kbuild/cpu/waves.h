// Wave ops on the CPU, each for a whole block at once. Their operands and results are arrays, indexed by thread.
// Values combine in the order that cuda/waves.h describes.
#pragma once

#include <kbuild/common/combiners.h>
#include <kbuild/cpu/blocks.h>

namespace kb {

KB_INLINE uint lowest_lane(uint lanes) { return __builtin_ctz(lanes); }

template <class Body>
KB_INLINE void each_lane(uint lanes, Body body) {
    for (; lanes; lanes &= lanes - 1) body(lowest_lane(lanes));
}

// The threads of a block that wait to run one barrier-free region.
struct Waiting {
    const uint* regions;
    uint count, region;
    // In vectorised code each of `count` is a group of `width` threads, and `present` has the lanes that are on in it.
    uint width = 1;
    const uint* present = nullptr;

    KB_INLINE Waiting with(const uint* lanes) const { return {regions, count, region, width, lanes}; }

    bool any() const {
        for (uint rank = 0; rank < count; rank++)
            if (regions[rank] == region) return true;
        return false;
    }

    // Calls body(rank of the warp's first thread, lanes) for each set of lanes that name each other in their masks.
    template <class Body>
    KB_INLINE void each_group(const uint* masks, Body body) const {
        for (uint warp = 0, rank = 0; rank < count; warp += 32) {
            uint pending = 0;
            for (uint lane = 0; lane < 32 && rank < count; lane += width, rank++)
                if (regions[rank] == region) pending |= (present ? present[rank] : 1) << lane;
            while (pending) {
                uint leader = lowest_lane(pending);
                uint group = masks ? pending & (masks[warp + leader] | 1u << leader) : pending;
                body(warp, group);
                pending &= ~group;
            }
        }
    }
};

KB_INLINE Waiting waiting(const Thread& thread, const uint* regions, uint region) {
    return {regions, thread.block_size.x * thread.block_size.y * thread.block_size.z, region};
}

inline void active_mask(Waiting threads, const uint* masks, uint* results) {
    threads.each_group(masks, [&](uint warp, uint group) {
        each_lane(group, [&](uint lane) { results[warp + lane] = group; });
    });
}

inline void wave_ballot(Waiting threads, const uint* masks, uint* results, const bool* votes) {
    threads.each_group(masks, [&](uint warp, uint group) {
        uint ballot = 0;
        each_lane(group, [&](uint lane) { ballot |= uint(votes[warp + lane]) << lane; });
        each_lane(group, [&](uint lane) { results[warp + lane] = ballot; });
    });
}

template <class T>
void wave_match(Waiting threads, const uint* masks, uint* results, const T* values) {
    threads.each_group(masks, [&](uint warp, uint group) {
        each_lane(group, [&](uint lane) {
            Bits<T> own = bit_cast<Bits<T>>(values[warp + lane]);
            uint same = 0;
            each_lane(group, [&](uint other) {
                same |= uint(bit_cast<Bits<T>>(values[warp + other]) == own) << other;
            });
            results[warp + lane] = same;
        });
    });
}

template <class T>
void wave_read(Waiting threads, const uint* masks, T* results, const T* values, const uint* sources) {
    threads.each_group(masks, [&](uint warp, uint group) {
        each_lane(group, [&](uint lane) {
            uint source = sources[warp + lane] % 32;
            results[warp + lane] = values[warp + (group >> source & 1 ? source : lane)];
        });
    });
}

// Combines a group's values, and calls joined(total of the lower half, lanes of the upper half) at each step.
template <class Combiner, class T, class Joined>
KB_INLINE T combine_lanes(uint group, const T* values, Joined joined) {
    T totals[32];  // of each aligned run of `width` lanes, at the place of its first
    each_lane(group, [&](uint lane) { totals[lane] = values[lane]; });
    for (uint width = 1; width < 32; width *= 2) {
        for (uint low = 0; low < 32; low += 2 * width) {
            uint run = (1u << width) - 1, high = low + width;
            uint lower = group & run << low, upper = group & run << high;
            if (!upper) continue;
            if (lower) joined(totals[low], upper);
            totals[low] = lower ? combine<Combiner>(totals[low], totals[high]) : totals[high];
        }
    }
    return totals[0];
}

template <class Combiner, class T>
void wave_reduce(Waiting threads, const uint* masks, T* results, const T* values) {
    threads.each_group(masks, [&](uint warp, uint group) {
        T total = combine_lanes<Combiner>(group, values + warp, [](T, uint) {});
        each_lane(group, [&](uint lane) { results[warp + lane] = total; });
    });
}

template <class Combiner, class T>
void wave_prefix(Waiting threads, const uint* masks, T* results, const T* values) {
    threads.each_group(masks, [&](uint warp, uint group) {
        T* prefixes = results + warp;
        each_lane(group, [&](uint lane) { prefixes[lane] = identity<Combiner, T>(); });
        combine_lanes<Combiner>(group, values + warp, [&](T below, uint upper) {
            each_lane(upper, [&](uint lane) { prefixes[lane] = combine<Combiner>(below, prefixes[lane]); });
        });
    });
}

}  // namespace kb
