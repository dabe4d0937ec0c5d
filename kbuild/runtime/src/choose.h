// Which variant of a CUDA kernel a launch may use.
#pragma once

#include "runtime.h"

#include <kbuild/common/variants.h>

#include <alloca.h>

namespace kb::host {

// A variant computes offsets in 32 signed bits, and may add a constant of up to 2^20 afterwards.
constexpr int64 most_tensor_bytes = (1ll << 31) - (1 << 21);

// The bytes that the tensor spans; negative if it does not have the layout.
inline int64 span_if_laid_out(const View& view, const TensorLayout& layout) {
    if (!view.data) return 0;
    if (reinterpret_cast<uint64>(view.data) & (layout.alignment - 1)) return -1;
    int64 span = layout.element_size;
    for (int dimension = 0; dimension < view.rank; dimension++) {
        int64 size = view.size[dimension], stride = view.stride[dimension];
        if (size == 0) return 0;
        if (size == 1) continue;
        bool within_element = dimension == view.rank - 1 && stride < layout.pitch_alignment && size * stride == layout.element_size;
        if (within_element) continue;
        if (layout.stride[dimension] ? stride != layout.stride[dimension] : stride & (layout.pitch_alignment - 1)) return -1;
        if (stride < 0 || size > most_tensor_bytes) return -1;
        span += (size - 1) * stride;
    }
    return span <= most_tensor_bytes ? span : -1;
}

struct Range {
    const char *first, *end;

    bool overlaps(Range other) const { return first < other.end && other.first < end; }
};

inline bool tensors_fit(const Variant& variant, const void* arguments) {
    auto ranges = static_cast<Range*>(alloca(variant.tensor_count * sizeof(Range)));
    for (int index = 0; index < variant.tensor_count; index++) {
        const TensorLayout& layout = variant.tensors[index];
        const View& view = argument<View>(arguments, layout.offset);
        int64 span = span_if_laid_out(view, layout);
        if (span < 0) return false;
        ranges[index] = {view.data, view.data + span};
        for (int other = 0; other < index; other++) {
            if (!ranges[index].overlaps(ranges[other]) || !(layout.written || variant.tensors[other].written)) continue;
            bool may_be_same = other < 31 && layout.aliases >> other & 1;
            if (!may_be_same || !is_same_view(view, argument<View>(arguments, variant.tensors[other].offset))) return false;
        }
    }
    return true;
}

inline bool has_divisor(uint number) {
    for (uint divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0) return true;
    return false;
}

// How many persistent blocks to launch. It is a prime, so that no block keeps getting the slow tiles at the edge of
// every row.
inline uint persistent_blocks(uint work, uint resident) {
    constexpr uint most_iterations = 256;  // so that a thread's sums stay short
    if (work <= resident) return work;
    if (work / most_iterations > resident) return work / most_iterations;
    while (has_divisor(resident)) resident--;
    return resident ? resident : 1;
}

// Whether its threads hold the sums of a tensor that differs along the rows, whose dimension that is.
inline bool holds_columns(const Variant& variant, const void* arguments, int dimension) {
    for (int index = 0; index < variant.tensor_count; index++) {
        const View& view = argument<View>(arguments, variant.tensors[index].offset);
        if (variant.tensors[index].sharing.is_held && view.data && view.stride[dimension]) return true;
    }
    return false;
}

// For such a variant: a number of blocks with which each thread comes back to its own columns, if the rows allow it.
inline uint blocks_for_columns(uint work, uint resident, uint tile, uint row) {
    constexpr uint waves = 4, iterations_for_a_flush = 8;
    uint divisor = tile, rest = row;
    while (rest) {
        uint next = divisor % rest;
        divisor = rest, rest = next;
    }
    uint period = row / divisor, usual = persistent_blocks(work, resident), wanted = max(usual, resident);
    if (usual == work) return usual;
    // If one wave would leave much of the GPU idle, several shorter ones fill it.
    if (wanted % period > wanted / 4) wanted = max(wanted, min(waves * resident, work / iterations_for_a_flush));
    uint blocks = max(wanted / period, 1u) * period;
    return blocks < work ? blocks : usual;
}

inline bool is_within_limits(Dim3 grid) { return grid.y <= max_grid.y && grid.z <= max_grid.z; }

struct Choice {
    const Variant* variant;  // null for the kernel as it was written
    Dim3 grid, block, extent;
    Dim3 threads;  // of the kernel, along each axis: the user's, or one for each iteration of its loops
    int64 shares = 0;  // of a row, where the variant has teams: one for each thread that could be busy
};

// A team is a power of two of a warp's lanes, or whole warps.
inline Choice with_teams(const Variant& variant, int64 width, Dim3 extent) {
    constexpr uint fewest = 4;  // which fill a sector of memory
    int64 shares = (width - 1) / variant.teams.elements + 1, rows = int64(extent.x) * extent.y * extent.z;
    uint size = uint(min<int64>((shares + 31) / 32 * 32, variant.teams.most));
    while (size > fewest && size <= 32 && size / 2 >= shares) size /= 2;
    uint teams = size > 32 ? 1 : team_block_threads / size;
    return {&variant, {uint((rows - 1) / teams + 1), 1, 1}, {size, teams, 1}, extent, extent, shares};
}

// Where there are too few rows to fill the GPU, gives each several blocks. They must all run at once.
inline void span_blocks(Choice& choice, uint resident_threads) {
    int64 threads = min<int64>(choice.shares, resident_threads / 2 / choice.grid.x);
    if (threads < 2 * max_block_threads) return;
    choice.grid.y = uint(min<int64>(threads / team_block_threads, team_block_threads));
    choice.block.x = team_block_threads;
}

inline bool find_reciprocals(const Variant& variant, const void* arguments, Reciprocal* reciprocals) {
    for (int at = 0; at < most_divisors && variant.divisors[at]; at++) {
        int64 divisor = variant.divisors[at]({}, {}, arguments);
        if (divisor < 1 || divisor > __INT32_MAX__) return false;
        reciprocals[at] = reciprocal_of(divisor);
    }
    return true;
}

// A launch that `may_be_bundled` is never too small for a variant.
inline Choice choose(const Variant* variant, Dim3 grid, Dim3 block, const void* arguments, bool may_be_bundled,
                     Reciprocal* reciprocals) {
    const Extent user_grid{grid.x, grid.y, grid.z}, user_block{block.x, block.y, block.z};
    for (; variant && variant->symbol; variant++) {
        if (variant->suits && !variant->suits(user_grid, user_block, arguments)) continue;
        if (variant->reorders && must_be_deterministic()) continue;
        int64 threads[3] = {int64(grid.x) * block.x, int64(grid.y) * block.y, int64(grid.z) * block.z};
        bool tiled = variant->tile[0], fits = tiled || variant->teams.width || variant->persistent || is_within_limits(grid);
        bool is_bundled = may_be_bundled && variant->bundled;
        double total = 1;
        int64 blocks = tiled ? 1 : int64(grid.x) * grid.y * grid.z;
        for (int axis = 0; axis < 3 && fits; axis++) {
            if (variant->threads[axis]) threads[axis] = variant->threads[axis](user_grid, user_block, arguments);
            fits = (is_bundled || threads[axis] >= variant->least[axis]) && threads[axis] <= variant->most[axis];
            total *= threads[axis];
            if (tiled && fits) blocks *= (uint(threads[axis]) - 1) / variant->tile[axis] + 1;
            fits &= blocks <= most_tensor_bytes;
        }
        if (!fits || (total < variant->fewest_threads && !is_bundled) || !tensors_fit(*variant, arguments)) continue;
        if (!find_reciprocals(*variant, arguments, reciprocals)) continue;
        Dim3 flat{uint(blocks), 1, 1}, extent{uint(threads[0]), uint(threads[1]), uint(threads[2])};
        if (tiled) return {variant, flat, tiled_block, extent, extent};
        Dim3 narrower{block.x / variant->slots, block.y, block.z};
        if (!variant->teams.width) return {variant, variant->persistent ? flat : grid, narrower, grid, extent};
        if (total <= most_tensor_bytes) return with_teams(*variant, variant->teams.width(user_grid, user_block, arguments), extent);
    }
    return {nullptr, grid, block, {}};
}

}  // namespace kb::host
