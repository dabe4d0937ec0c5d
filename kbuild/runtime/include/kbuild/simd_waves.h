// A block's groups at a barrier or a wave op. An array of their vectors is also one of their threads' values.
#pragma once

#include "cpu_waves.h"
#include "simd_launch.h"

namespace kb::simd { namespace {

KB_INLINE bool groups_fill_warps(Dim3 block) { return block.x % lanes == 0 || block.y * block.z == 1; }

KB_INLINE Waiting waiting(const Thread& thread, const uint* stretches, uint stretch) {
    return {stretches, group_count(thread.block_size), stretch, lanes};
}

} }  // namespace kb::simd
