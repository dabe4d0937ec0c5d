// What host code and kernels agree on. Includes nothing, since every generated file includes it.
#pragma once

namespace kb {

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using uint = unsigned;
using int64 = long long;
using uint64 = unsigned long long;

constexpr int max_rank = 6;

// A dimension past the rank has size 1 and stride 0.
struct View {
    char* data;
    int64 size[max_rank];
    int64 stride[max_rank];  // in bytes
    int rank;
    int slot;  // host code's own: which of the call's tensors this is; 0 for none
};

inline bool is_same_view(const View& one, const View& other) {
    return !__builtin_memcmp(&one, &other, __builtin_offsetof(View, rank));
}

struct Dim3 {
    uint x, y, z;
};

// CUDA's limits on a launch, which hold on the CPU too.
constexpr uint max_block_threads = 1024;
constexpr Dim3 max_block{1024, 1024, 64}, max_grid{0x7FFFFFFF, 0xFFFF, 0xFFFF};
constexpr int64 max_axis_threads = (1ll << 31) - (1 << 21);  // along y and z, where an entry point's grid is past those

// The positions that one launch of a plain function runs. They count through the leading dimensions, the last fastest.
constexpr int max_launch_dimensions = 4;

struct Positions {
    uint sizes[max_launch_dimensions];
    uint count;
    int64 first, steps[max_launch_dimensions];  // of the numbers that `Random` knows them by
    uint multipliers[max_launch_dimensions], shifts[max_launch_dimensions];  // that divide by the sizes
};

constexpr uint tiled_block_warps = 4;  // in each block of a tiled CUDA variant

// Teams of at most a warp share a block of this many threads. A team that spans blocks has up to this many of them.
constexpr uint team_block_threads = 128;

// Where the blocks of one team meet. It starts as zeros.
struct Meeting {
    uint arrivals, unused;
    uint64 values[2][team_block_threads];
};

// The argument of the kernel that adds a tensor's replicas to it; see cuda/replicas.h.
struct Replicas {
    char *tensor, *first;
    uint count, pitch;  // the bytes from one to the next
    uint scalars, scalar_size;  // that each spans, gaps too
};

// The first thing that a kernel found wrong. All zero before the launch.
struct Fault {
    enum Kind : int { none, out_of_bounds, race, out_of_memory };
    int kind;
    int site;  // indexes the sites in its source's checks
    int64 index, size;
    Dim3 block, thread;
    Dim3 other_thread;  // of a race
    int other_site;
};

// What a CUDA kernel says of a fault at one site. The index comes before `fact`, and the size after it.
struct SiteText {
    const char *file, *fact;
    uint line;
    bool is_about_types;  // so that `fact` is the whole message
};

constexpr int most_reported_sites = 4096;  // that a file's tolerant checks tell apart

// One worker's view of the blocks that it shares with others; see `take_blocks` in cpu/blocks.h.
struct BlockQueue {
    int64* next;
    int64 count, fewest, workers;
};

struct CpuLaunch {
    const void* arguments;  // a struct of the kernel's parameters
    Dim3 grid, block;
    Fault* fault;
    const BlockQueue* queue;  // null if one worker runs all the blocks
    bool is_unproved;  // so only the kernel with all of its checks may run
};

// Runs blocks [first, last), numbered x first, and any that it takes from the queue. Called from many threads at once.
using CpuKernel = void(const CpuLaunch& launch, int64 first, int64 last);

}  // namespace kb
