// A block's groups at a barrier or a wave op. An array of their vectors is also one of their threads' values.
#pragma once

#include <kbuild/cpu/waves.h>
#include <kbuild/cpu/simd_arithmetic.h>
#include <kbuild/cpu/simd_launch.h>

namespace kb::simd { namespace {

KB_INLINE bool groups_fill_warps(Dim3 block) { return block.x % lanes == 0 || block.y * block.z == 1; }

KB_INLINE Waiting waiting(const Thread& thread, const uint* regions, uint region) {
    return {regions, group_count(thread.block_size), region, lanes};
}

using kb::active_mask, kb::wave_ballot, kb::wave_match, kb::wave_prefix, kb::wave_read;

template <class Combiner, class V>
KB_INLINE V combined(V a, V b) {
    if constexpr (is_same<Combiner, Add>) return a + b;
    else if constexpr (is_same<Combiner, Min>) return a == b ? V(int32s(a) | int32s(b)) : min(a, b);
    else return a == b ? V(int32s(a) & int32s(b)) : max(a, b);
}

// In every lane, and in the order of `combine_lanes`.
template <class Combiner, int Width, class T>
KB_INLINE Vector<T> combined_over(const T* values) {
    if constexpr (Width == 1) {
        return load_whole<Vector<T>>(values);
    } else {
        Vector<T> low = combined_over<Combiner, Width / 2>(values);
        if constexpr (Width > lanes) return combined<Combiner>(low, combined_over<Combiner, Width / 2>(values + Width / 2));
        else return combined<Combiner>(low, shuffle<lane_at_distance<Width / 2>>(low, low));
    }
}

template <class Combiner, class T>
void wave_reduce(const Waiting& groups, const uint* masks, T* results, const T* values) {
    if constexpr (sizeof(T) == 4 && (is_same<Combiner, Add> || is_same<Combiner, Min> || is_same<Combiner, Max>)) {
        bool everyone = !masks && groups.count * lanes % 32 == 0;
        for (uint group = 0; group < groups.count && everyone; group++)
            everyone = groups.regions[group] == groups.region && groups.present[group] == (1 << lanes) - 1;
        if (everyone) {
            for (uint warp = 0; warp < groups.count * lanes; warp += 32) {
                Vector<T> total = combined_over<Combiner, 32>(values + warp);
                for (uint lane = 0; lane < 32; lane += lanes) store_whole(results + warp + lane, total);
            }
            return;
        }
    }
    kb::wave_reduce<Combiner>(groups, masks, results, values);
}

} }  // namespace kb::simd
