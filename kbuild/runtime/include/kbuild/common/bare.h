// How the runtime calls a hand-written kernel, which takes addresses where generated ones take Views.
#pragma once

#include <kbuild/common/abi.h>

namespace kb::host {

constexpr int bare_alignment = 64;  // of each packed parameter

struct Move {
    int start, destination, size;  // from the runtime's arguments to the packed parameters
};

struct Function;

struct Bare {
    int parameter_count, packed_size, move_count;
    const int* offsets;  // of each packed parameter
    const Move* moves;
    const int* alignments;  // that each tensor's data needs
    int shared_offset;  // of the argument that has the bytes of dynamic shared memory, or negative
    const Function* launcher;  // of a backward kernel: launches it, given the forward kernel's arguments
};

// What `CpuLaunch::arguments` points to, for a CPU implementation.
struct BareCall {
    void** parameters;
    bool failed;
    char failure[512];
};

}  // namespace kb::host
