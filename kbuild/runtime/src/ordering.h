// Whether a launch gives the same result in whatever order its threads run.
#pragma once

#include "runtime.h"

#include <kbuild/common/scalar.h>

namespace kb::host {

inline const char* last_element(const View& view) {
    const char* last = view.data;
    for (int dimension = 0; dimension < view.rank; dimension++)
        last += (view.size[dimension] - 1) * view.stride[dimension];
    return last;
}

inline bool is_shared(const Signature& kernel, const Hazard& hazard, uint64 shared) {
    for (int index = 0; shared && index < kernel.tensor_count; index++)
        if (kernel.tensors[index].offset == hazard.offset) return shared >> index % 64 & 1;
    return shared;
}

// `shared` has the tensors that several positions of a plain function write.
inline const char* find_reason(const Kernel& kernel, const Hazard* hazard, Extent grid, Extent block, const void* arguments,
                               uint64 shared) {
    const View* view = hazard->offset < 0 ? nullptr : &argument<View>(arguments, hazard->offset);
    if (view && !view->data) return nullptr;
    if (!hazard->is_safe(grid, block, arguments) || is_shared(kernel.signature, *hazard, shared)) return hazard->reason;
    for (const Hazard* earlier = kernel.hazards; view && earlier < hazard; earlier++) {
        if (earlier->offset < 0) continue;
        const View& other = argument<View>(arguments, earlier->offset);
        if (other.data && other.data <= last_element(*view) && view->data <= last_element(other))
            return "two tensors that it changes atomically may share memory";
    }
    return nullptr;
}

// Why the order may matter, or null.
inline const char* find_nondeterminism(const Kernel& kernel, Extent grid, Extent block, const void* arguments,
                                       uint64 shared) {
    for (const Hazard* hazard = kernel.hazards; hazard && hazard->reason; hazard++)
        if (const char* reason = find_reason(kernel, hazard, grid, block, arguments, shared)) return reason;
    return nullptr;
}

// On CUDA, sums get a fixed order if each thread that runs at once has a replica of their tensors.
constexpr int64 usual_ordering_bytes = 256 << 20, most_ordering_bytes = 1 << 30, fewest_ordered_threads = 1024;

inline int64 replica_pitch(const Hazard& hazard, const View& view) {
    return (last_element(view) - view.data + hazard.element_size + 15) / 16 * 16;
}

// The hazards, by their bits, that replicas must and can remove. If they cannot remove one, it is 0 and `race` says why.
inline uint64 sums_to_order(const Kernel& kernel, Extent grid, Extent block, const void* arguments, uint64 shared,
                            const char*& race) {
    uint64 found = 0;
    for (int at = 0; kernel.fold && kernel.hazards[at].reason; at++) {
        const char* reason = find_reason(kernel, kernel.hazards + at, grid, block, arguments, shared);
        if (reason && (reason != kernel.hazards[at].reason || !kernel.hazards[at].scalar_size || at >= 64)) {
            race = reason;
            return 0;
        }
        if (reason) found |= 1ull << at;
    }
    return found;
}

// How many blocks may run at once; 0 if too few would.
inline int64 ordered_blocks(const Kernel& kernel, uint64 sums, Dim3 grid, Dim3 block, const void* arguments) {
    int64 threads = int64(block.x) * block.y * block.z, bytes = 0, all = int64(grid.x) * grid.y * grid.z;
    for (int at = 0; at < 64; at++)
        if (sums >> at & 1) bytes += threads * replica_pitch(kernel.hazards[at], argument<View>(arguments, kernel.hazards[at].offset));
    int64 blocks = min(all, max(usual_ordering_bytes / bytes, (fewest_ordered_threads - 1) / threads + 1));
    return blocks <= most_ordering_bytes / bytes ? blocks : 0;
}

}  // namespace kb::host
