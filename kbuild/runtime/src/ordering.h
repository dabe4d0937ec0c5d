// Whether a launch gives the same result in whatever order its threads run.
#pragma once

#include "runtime.h"

namespace kb::host {

inline const char* last_element(const View& view) {
    const char* last = view.data;
    for (int dimension = 0; dimension < view.rank; dimension++)
        last += (view.size[dimension] - 1) * view.stride[dimension];
    return last;
}

// Why the order may matter, or null.
inline const char* find_nondeterminism(const Hazard* hazards, Extent grid, Extent block, const void* arguments) {
    for (const Hazard* hazard = hazards; hazard->reason; hazard++) {
        const View* view = hazard->offset < 0 ? nullptr : &argument<View>(arguments, hazard->offset);
        if (view && !view->data) continue;
        if (!hazard->is_safe(grid, block, arguments)) return hazard->reason;
        for (const Hazard* earlier = hazards; view && earlier < hazard; earlier++) {
            if (earlier->offset < 0) continue;
            const View& other = argument<View>(arguments, earlier->offset);
            if (other.data && other.data <= last_element(*view) && view->data <= last_element(other))
                return "two tensors that it changes atomically may share memory";
        }
    }
    return nullptr;
}

// As `find_nondeterminism`, but null unless torch has been asked for deterministic algorithms.
inline const char* forbidden_nondeterminism(const Kernel& kernel, Extent grid, Extent block, const void* arguments) {
    const char* reason = kernel.hazards ? find_nondeterminism(kernel.hazards, grid, block, arguments) : nullptr;
    return reason && must_be_deterministic() ? reason : nullptr;
}

}  // namespace kb::host
