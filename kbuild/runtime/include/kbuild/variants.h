// The optimiser's versions of a CUDA kernel, and what each needs of a launch.
#pragma once

#include "host.h"

namespace kb::host {

struct TensorLayout {
    int offset;  // of its View among the arguments
    int element_size;
    bool written;
    int alignment, pitch_alignment;  // of its data, and of its strides
    int stride[max_rank];  // 0 where any will do
};

// It takes the kernel's parameters and then a Dim3: the launch's extent, in threads if it is tiled, else in blocks.
struct Variant {
    const char* symbol;  // null ends a list
    LoadedKernel* loaded;
    int tensor_count;
    const TensorLayout* tensors;
    int tile[3];  // the user's threads that one block runs, by axis; zeros if it keeps the user's blocks
    int least[3], most[3];  // threads along each axis
    int fewest_threads;
    bool persistent;  // its blocks take the work in turns, so launch only as many as can run at once
    int staging_bytes;
};

constexpr Dim3 tiled_block{32, 4, 1};

}  // namespace kb::host
