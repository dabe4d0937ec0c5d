// The part of launch.cpp that runs a generated kernel on torch's CPU threads.
#pragma once

#include "runtime.h"

#include <kbuild/cpu/blocks.h>

namespace kb::host {
namespace {

bool report(const Kernel& kernel, const Fault& fault) {
    if (fault.kind == Fault::none) return true;
    return succeeded(ask(glue.faults, "fault", "(sKN)", kernel.signature.parameters->name, kernel.checks,
                         PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&fault), sizeof fault)));
}

// This many threads of a vectorised kernel with no loop take about as long as waking the pool.
constexpr int64 threads_worth_sharing = 16384;
constexpr int64 most_shares = 4096;

struct SharedBlocks {
    CpuKernel* code;
    CpuLaunch launch;
    int64 count, fewest, shares;
    alignas(64) int64 next;
};

// torch splits the shares evenly among its threads, so a worker's part of them tells how many workers there are.
void work(int64_t first_share, int64_t last_share, void* context) {
    SharedBlocks& blocks = *static_cast<SharedBlocks*>(context);
    BlockQueue queue{&blocks.next, blocks.count, blocks.fewest, (blocks.shares - 1) / (last_share - first_share) + 1};
    if (queue.workers == 1) return blocks.code(blocks.launch, 0, blocks.count);
    CpuLaunch launch = blocks.launch;
    launch.queue = &queue;
    for (int64 first, last; take_blocks(queue, first, last);) blocks.code(launch, first, last);
}

bool run_on_cpu(const Kernel& kernel, Extent grid, Extent block, const void* arguments, Verdict verdict, bool is_racy) {
    Fault fault{};
    CpuLaunch launch{arguments, narrowed(grid), narrowed(block), &fault, nullptr, verdict == unproved};
    int64 count = grid.x * grid.y * grid.z;
    int64 share = kernel.loops ? 1 : threads_worth_sharing / (block.x * block.y * block.z);
    if (!kernel.loops && count <= share) {
        kernel.cpu_code(launch, 0, count);
        return report(kernel, fault);
    }
    SharedBlocks blocks{kernel.cpu_code, launch, count, (share + 3) / 4, min((count - 1) / share + 1, most_shares), 0};
    if (is_racy && must_be_deterministic()) blocks.shares = 1;  // one worker keeps one order
    return share_out(blocks.shares, work, &blocks) && report(kernel, fault);
}

}  // namespace
}  // namespace kb::host
