// Runs a launch one block at a time. Each thread is a fibre, which runs until it waits for others.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

constexpr int warp_size = 32, most_threads = 1024;
constexpr size_t stack_bytes = (640 << 10) + 1088;  // the odd part keeps the stacks in different cache sets
constexpr Bits undefined = ~0ull;  // a NaN of any width

// All that only the running thread can reach, so that one comparison tells such an address.
struct {
    Registers registers;
    alignas(64) char stacks[most_threads][stack_bytes];
} private_memory;

struct Thread {
    enum State { ready, at_warp_op, at_barrier, exited } state;
    Dim3 index;
    WarpOp op;
    unsigned mask, source;
    Bits value, result;
    bool started;
    jmp_buf start, resumption;
};

Thread threads[most_threads];
int running, thread_count;
jmp_buf scheduler, launcher;
const Kernel* kernel;
void** parameters;
std::minstd_rand chance;
char failure[512];

// The clock ticks whenever a thread gets its turn.
uint64_t now, launch_time, block_time, barrier_time;
uint64_t warp_sync_time[most_threads][warp_size];  // of a thread's last __syncwarp with each lane

[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(failure, sizeof failure / 2, format, values);
    va_end(values);
    Dim3 block = registers.block_index;
    snprintf(failure + length, sizeof failure - length, ", in thread %d of block (%u, %u, %u) of %s", running, block.x,
             block.y, block.z, kernel->symbol);
    _longjmp(launcher, 1);
}

// Whether what that thread did at that time is sure to come before what the running one does now.
bool happened_before(int thread, uint64_t time) {
    if (time <= block_time) return time <= launch_time;
    if (thread == running || time <= barrier_time) return true;
    return thread / warp_size == running / warp_size && time <= warp_sync_time[running][thread % warp_size];
}

// swapcontext makes a system call, so contexts only give each fibre its stack, and jumps do the switching.
void fibre() {
    if (_setjmp(threads[running].start)) {
        kernel->call(kernel->function, parameters);
        threads[running].state = Thread::exited;
    }
    _longjmp(scheduler, 1);
}

void make_fibre(int rank) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {private_memory.stacks[rank], 0, stack_bytes};
    makecontext(&context, fibre, 0);
    running = rank;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void give_turn(int rank) {
    Thread& thread = threads[running = rank];
    registers.thread_index = thread.index;
    registers.lane = rank % warp_size;
    now++;
    if (!_setjmp(scheduler)) _longjmp(std::exchange(thread.started, true) ? thread.resumption : thread.start, 1);
}

void wait(Thread::State state) {
    threads[running].state = state;
    if (!_setjmp(threads[running].resumption)) _longjmp(scheduler, 1);
}

bool is_in_image(const void* address) { return address >= kernel->image && address < kernel->image_end; }

// A GPU inlines every call, so a place in the code is the whole chain of callers. `frame` is that of the last callee.
// The high half is the place in the kernel itself, so earlier places get lower numbers.
Bits place_in_code(void* frame) {
    struct Frame {
        Frame* caller;
        const char* return_address;
    };
    Bits in_kernel = 0, latest = 0, chain = 0;
    for (auto at = static_cast<Frame*>(frame); is_in_image(at->return_address); at = at->caller) {
        in_kernel = std::exchange(latest, at->return_address - kernel->image);  // the last of all is in `Kernel::call`
        chain = chain * 1000003 + latest;
    }
    return in_kernel << 32 | uint32_t(chain);
}

template <class Action>
void for_each_lane(unsigned lanes, Action action) {
    for (; lanes; lanes &= lanes - 1) action(__builtin_ctz(lanes));
}

class Warp {
public:
    explicit Warp(int number) : first(number * warp_size), lanes(threads + first) {}

    // Until each lane has exited or is at a barrier. If it `splinters`, lanes that could be together may not be.
    void run(const int* lane_order, bool splinters) {
        do {
            for (int turn = 0; turn < warp_size; turn++)
                if (int rank = first + lane_order[turn]; rank < thread_count && threads[rank].state == Thread::ready)
                    give_turn(rank);
        } while (finish_warp_ops() || converge(splinters));
        if (unsigned stuck = waiting()) {
            running = first + __builtin_ctz(stuck);
            fail("deadlock: some of the lanes %#x never join a warp operation", threads[running].mask);
        }
    }

private:
    int first;
    Thread* lanes;

    template <class Test>
    unsigned select(unsigned among, Test test) const {
        unsigned found = 0;
        for_each_lane(among, [&](int lane) { found |= unsigned(test(lanes[lane])) << lane; });
        return found;
    }

    unsigned alive() const {
        unsigned existing = ~0u >> std::max(first + warp_size - thread_count, 0);
        return select(existing, [](Thread& lane) { return lane.state != Thread::exited; });
    }

    unsigned waiting() const {
        return select(alive(), [](Thread& lane) { return lane.state == Thread::at_warp_op; });
    }

    bool finish_warp_ops() {
        bool any = false;
        for (unsigned left = waiting(); left;) {
            Thread& leader = lanes[__builtin_ctz(left)];
            auto is_alike = [&](Thread& lane) { return lane.op == leader.op && lane.mask == leader.mask; };
            unsigned group = select(left, is_alike);
            left &= ~group;
            if (leader.op == WarpOp::active_mask || group != (leader.mask & alive())) continue;
            finish(leader.op, group);
            any = true;
        }
        return any;
    }

    void finish(WarpOp op, unsigned group) {
        auto holding = [&](Bits value) { return select(group, [=](Thread& lane) { return lane.value == value; }); };
        unsigned like_first = holding(lanes[__builtin_ctz(group)].value), votes = group & ~holding(0);
        for_each_lane(group, [&](int lane) {
            Thread& own = lanes[lane];
            own.state = Thread::ready;
            switch (op) {
            case WarpOp::sync:
                for_each_lane(group, [&](int other) { warp_sync_time[first + lane][other] = now; });
                break;
            case WarpOp::shuffle: own.result = group >> own.source & 1 ? lanes[own.source].value : undefined; break;
            case WarpOp::ballot: own.result = votes; break;
            case WarpOp::all: own.result = votes == group; break;
            case WarpOp::match_any: own.result = holding(own.value); break;
            case WarpOp::match_all: own.result = like_first == group; break;
            case WarpOp::active_mask: own.result = group; break;
            }
        });
    }

    // Answers __activemask() for the lanes that are furthest behind, so that they can catch up with the others.
    bool converge(bool splinters) {
        unsigned asking = select(waiting(), [](Thread& lane) { return lane.op == WarpOp::active_mask; });
        if (!asking) return false;
        Bits place = undefined;
        for_each_lane(asking, [&](int lane) { place = std::min(place, lanes[lane].value); });
        unsigned group = select(asking, [=](Thread& lane) { return lane.value == place; });
        unsigned part = splinters ? group & unsigned(chance() ^ chance() << 16) : 0;
        finish(WarpOp::active_mask, part ? part : group);
        return true;
    }
};

// Forwards, backwards or shuffled.
void choose_order(int* order, int count) {
    std::iota(order, order + count, 0);
    if (int way = chance() % 3; way == 1) std::reverse(order, order + count);
    else if (way == 2) std::shuffle(order, order + count, chance);
}

void run_block() {
    int warp_count = (thread_count - 1) / warp_size + 1, warp_order[most_threads / warp_size], lane_order[warp_size];
    choose_order(warp_order, warp_count);
    choose_order(lane_order, warp_size);
    bool splinters = chance() % 4 == 0;
    for (int rank = 0; rank < thread_count; rank++) threads[rank].state = Thread::ready, threads[rank].started = false;
    block_time = now;
    for (bool any_left = true; std::exchange(any_left, false); barrier_time = now) {
        for (int turn = 0; turn < warp_count; turn++) Warp(warp_order[turn]).run(lane_order, splinters);
        for (int rank = 0; rank < thread_count; rank++)
            if (threads[rank].state == Thread::at_barrier) threads[rank].state = Thread::ready, any_left = true;
    }
}

Dim3 unflatten(uint64_t rank, Dim3 size) {
    return {unsigned(rank % size.x), unsigned(rank / size.x % size.y), unsigned(rank / size.x / size.y)};
}

// False if it ended in a `failure`.
bool run_grid(Dim3 grid, Dim3 block, unsigned seed) {
    static int fibre_count;
    registers.grid_size = grid;
    registers.block_size = block;
    thread_count = block.x * block.y * block.z;
    while (fibre_count < thread_count) make_fibre(fibre_count++);
    for (int rank = 0; rank < thread_count; rank++) threads[rank].index = unflatten(rank, block);
    uint64_t count = uint64_t(grid.x) * grid.y * grid.z;
    std::seed_seq seeds{seed, unsigned(count)};
    chance.seed(seeds);
    bool backwards = chance() % 2;
    launch_time = now;
    if (_setjmp(launcher)) return false;
    for (uint64_t turn = 0; turn < count; turn++) {
        registers.block_index = unflatten(backwards ? count - 1 - turn : turn, grid);
        run_block();
    }
    return true;
}

}  // namespace

Registers& registers = private_memory.registers;

void barrier() { wait(Thread::at_barrier); }

Bits warp_op(WarpOp op, unsigned mask, Bits value, unsigned source) {
    Thread& thread = threads[running];
    if (!(mask >> registers.lane & 1)) fail("a warp operation's mask %#x leaves out its own lane", mask);
    thread.op = op;
    thread.mask = mask;
    thread.value = op == WarpOp::active_mask ? place_in_code(__builtin_frame_address(0)) : value;
    thread.source = source;
    wait(Thread::at_warp_op);
    return thread.result;
}

}  // namespace emulator
