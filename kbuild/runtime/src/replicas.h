// When a CUDA variant should add to replicas of a tensor, since a long run of adds to one element loses digits.
#pragma once

#include "choose.h"

#include <kbuild/common/scalar.h>

namespace kb::host {

// A run of n equal floats is off by up to n * 2e-8. Replicas cost two more launches, so short runs do without.
constexpr double longest_plain_run = 512, run_in_a_replica = 128;
constexpr double unbiased_gain = 16;  // a table's sums are added without drift, so their runs may be that much longer
constexpr int64 most_replicas = 8192, most_replica_bytes = 32 << 20, replica_alignment = 256;

// An estimate of how many adds go to one element, if they are spread evenly.
inline double run_of_adds(const Sharing& sharing, const View& view, int64 span, Dim3 extent, Dim3 block, double blocks,
                          double team_warps) {
    const uint extents[] = {extent.x, extent.y, extent.z}, block_sizes[] = {block.x, block.y, block.z};
    double threads = 1, positions = 1, elements = 1;
    for (int axis = 0; axis < 3; axis++) {
        threads *= extents[axis];
        if (sharing.axes >> axis & 1) positions *= sharing.between_blocks ? extents[axis] : block_sizes[axis];
    }
    for (int dimension = 0; dimension < view.rank; dimension++)
        if (sharing.dimensions >> dimension & 1 && view.stride[dimension]) elements *= view.size[dimension];
    double run = threads / min(positions, elements) / sharing.merged;
    run *= max(1.0, team_warps * sharing.scalar_size / span);  // each warp of a team adds by itself
    return span <= sharing.table_bytes ? min(run, blocks) / unbiased_gain : run;
}

// The replicas for one tensor; a count below 2 means none. `block` is the user's.
inline Replicas plan_replicas(const TensorLayout& layout, const View& view, Dim3 block, const Choice& choice) {
    double blocks = double(choice.grid.x) * choice.grid.y * choice.grid.z;
    double team_warps = choice.shares ? choice.block.x / 32.0 * choice.grid.y : 1;
    int64 span = layout.sharing.scalar_size ? span_if_laid_out(view, layout) : 0;
    double run = span ? run_of_adds(layout.sharing, view, span, choice.threads, block, blocks, team_warps) : 0;
    if (run <= longest_plain_run) return {};
    int64 pitch = (span + replica_alignment - 1) / replica_alignment * replica_alignment;
    int64 count = min(int64(min(run / run_in_a_replica, blocks)), min(most_replicas, most_replica_bytes / pitch));
    uint scalar_size = layout.sharing.scalar_size;
    return {view.data, nullptr, uint(count), uint(pitch), uint(span / scalar_size), scalar_size};
}

}  // namespace kb::host
