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

inline bool is_shared(const Signature& kernel, const Hazard& hazard, uint64 shared) {
    for (int index = 0; shared && index < kernel.tensor_count; index++)
        if (kernel.tensors[index].offset == hazard.offset) return shared >> index % 64 & 1;
    return shared;
}

// Why the order may matter, or null. `shared` has the tensors that several positions of a plain function write.
inline const char* find_nondeterminism(const Kernel& kernel, Extent grid, Extent block, const void* arguments,
                                       uint64 shared) {
    for (const Hazard* hazard = kernel.hazards; hazard && hazard->reason; hazard++) {
        const View* view = hazard->offset < 0 ? nullptr : &argument<View>(arguments, hazard->offset);
        if (view && !view->data) continue;
        if (!hazard->is_safe(grid, block, arguments) || is_shared(kernel.signature, *hazard, shared)) return hazard->reason;
        for (const Hazard* earlier = kernel.hazards; view && earlier < hazard; earlier++) {
            if (earlier->offset < 0) continue;
            const View& other = argument<View>(arguments, earlier->offset);
            if (other.data && other.data <= last_element(*view) && view->data <= last_element(other))
                return "two tensors that it changes atomically may share memory";
        }
    }
    return nullptr;
}

}  // namespace kb::host
