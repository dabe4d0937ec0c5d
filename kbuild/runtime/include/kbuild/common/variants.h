// The optimiser's versions of a CUDA kernel, and what each needs of a launch.
#pragma once

#include <kbuild/common/host.h>

namespace kb::host {

// How threads share the elements of a tensor that they only add to. It tells how long a run of adds to one may get.
struct Sharing {
    int scalar_size;  // 0 unless the variant can add to replicas of the tensor
    int dimensions;  // bit d: subscript d differs between threads
    int axes;  // bit a: subscripts differ along that axis
    bool between_blocks;  // and not only within each
    int merged;  // how many threads' terms become one add
    int table_bytes;  // up to this span, a whole block's terms do
    bool is_held;  // a thread sums its terms for as long as their address stays the same
};

struct TensorLayout {
    int offset;  // of its View among the arguments
    int element_size;
    bool written;
    int alignment, pitch_alignment;  // of its data, and of its strides
    int stride[max_rank];  // 0 where any will do
    Sharing sharing;
    int aliases;  // bit t: it may be the same view as tensor t, although one of them is written
};

constexpr int most_divisors = 8;

// Granlund and Montgomery's division by an invariant integer: n / d is (n * multiplier / 2^32 + n) >> shift.
struct Reciprocal {
    uint multiplier, shift;
};

inline Reciprocal reciprocal_of(uint64 divisor) {
    uint64 shift = divisor > 1 ? 64 - __builtin_clzll(divisor - 1) : 0, excess = (uint64(1) << shift) - divisor;
    return {uint(divisor && excess ? (excess << 32) / divisor : 0) + 1, uint(shift)};
}

// For a variant in which a team of threads runs each of the user's.
struct Teams {
    LaunchTerm width;  // of the longest row; null if it has no teams
    int elements;  // of a row, for each thread of a team
    int most;  // threads in a block
    bool may_span_blocks;
};

// The shared memory of a variant with tiles, which may pass what a kernel gets unasked.
struct Room {
    int needed, for_each_warp;
    int spare;  // of use if the GPU has it
};

// It takes the kernel's parameters, a pointer for its faults, and a Dim3: the launch's extent, in threads if it is
// tiled or has teams, else in blocks. It may take the user's block after that, then its teams' Meetings,
// and then a Reciprocal for each of `most_divisors`.
struct Variant {
    const char* symbol;  // null ends a list
    LoadedKernel* loaded;
    int tensor_count;
    const TensorLayout* tensors;
    const Variant* fold;  // the kernel that adds replicas to their tensor
    LaunchTerm suits;  // or null
    LaunchTerm threads[3];  // along each axis, where that differs from the user's launch; else null
    LaunchTerm divisors[most_divisors];  // sizes that it divides by, which must be positive; null after the last
    Teams teams;
    int slots;  // neighbours along x that one thread runs, where it is not tiled
    int tile[3];  // the user's threads that one block runs, by axis; zeros if it keeps the user's blocks
    int least[3], most[3];  // threads along each axis
    int fewest_threads;
    bool persistent;  // its blocks loop over the work, so launch only as many as can run at once
    bool reorders;  // it adds floats in any order, where the kernel as written has a fixed one
    int shared_bytes;  // of dynamic shared memory
    Room room;
    int bundle_capacity;
    const Variant* bundled;  // the kernel that runs that many calls of a plain function at once, or null
};

// One of the calls in a bundle. The address of each of the variant's tensors follows it.
struct Item {
    uint first_block, count;
};

constexpr int most_parameter_bytes = 4096;  // that every toolkit and driver allows

constexpr Dim3 tiled_block{32, tiled_block_warps, 1};

}  // namespace kb::host
