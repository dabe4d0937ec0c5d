// How the runtime calls a hand-written kernel, which takes addresses where generated ones take Views.
#pragma once

#include <kbuild/common/abi.h>

namespace kb::host {

constexpr int bare_alignment = 64;  // of each packed parameter

struct Move {
    int start, destination, size;  // from the runtime's arguments to the packed parameters
    int shift;  // if not zero, what is moved is a stride in bytes, which this turns into one in elements
};

struct BareTensor {
    int alignment;  // that its data needs
    int known_strides;  // bit `max_rank + i`: the kernel is told `stride(i)`, where `i` may count from the end
    bool is_optional;  // so the kernel gets null if it is empty
    bool is_narrow;  // the kernel reaches its elements with 32-bit offsets
    const char* constant;  // the symbol of the `__constant__` variable that it is copied to, or null
    int constant_bytes;
};

struct Function;

struct Bare {
    int parameter_count, packed_size, move_count;
    const int* offsets;  // of each packed parameter
    const Move* moves;
    const BareTensor* tensors;
    int shared_offset;  // of the argument that has the bytes of dynamic shared memory, or negative
    const Function* launcher;  // of a backward kernel: launches it, given the forward kernel's arguments
    bool is_cooperative;
};

// What `CpuLaunch::arguments` points to, for a CPU implementation.
struct BareCall {
    void** parameters;
    bool failed;
    char failure[512];
};

}  // namespace kb::host
