// Checks each access that a kernel makes: its alignment, its bounds, and that no other thread's races with it.
#pragma once

#include <kbuild/common/abi.h>
#include <stdlib.h>
#include <string.h>

#include <vector>

#include "threads.h"

namespace emulator {
namespace {

// Shared memory is that of a consumer GPU, so a kernel may build and still be too large for it.
constexpr size_t default_shared_bytes = 48 << 10, most_shared_bytes = 99 << 10, shared_gap = 4096;
const char* const access_names[] = {"read", "read-only load", "write", "atomic operation"};

struct Visit {
    uint64_t time : 48, thread : 14, access : 2;
};

// What last happened to one scalar of a tensor, or to one byte of shared memory.
struct Cell {
    Visit change, read;
};

struct Region {
    char *first, *end;
    int cell_shift;  // a cell has 2 to this power bytes
    Cell* cells;
    std::vector<bool> in_use;  // by cell; empty if there are no gaps

    size_t cell_at(const char* address) const { return (address - first) >> cell_shift; }
};

struct Tensor {
    kb::View view;
    int item_size;

    char* end() const {
        char* last = view.data;
        for (int axis = 0; axis < view.rank; axis++) last += (view.size[axis] - 1) * view.stride[axis];
        return last + item_size;
    }

    bool is_contiguous() const {
        kb::int64 expected = item_size;
        for (int axis = view.rank - 1; axis >= 0; expected *= view.size[axis--])
            if (view.size[axis] > 1 && view.stride[axis] != expected) return false;
        return true;
    }

    void mark(Region& region, char* start, int axis = 0) const {
        if (axis == view.rank)
            for (size_t cell = region.cell_at(start); cell < region.cell_at(start + item_size); cell++)
                region.in_use[cell] = true;
        else
            for (kb::int64 index = 0; index < view.size[axis]; index++)
                mark(region, start + index * view.stride[axis], axis + 1);
    }
};

std::vector<Region> global_regions, shared_regions;  // each in the order of their addresses
std::vector<Region> pinned_regions;
bool finds_races;

void* pin(size_t bytes) {
    char* first = new char[bytes];
    pinned_regions.push_back({first, first + bytes, 0, nullptr, {}});
    return first;
}

alignas(32) unsigned char dynamic_bytes[most_shared_bytes + shared_gap];
Cell dynamic_cells[most_shared_bytes];
Region dynamic_region{reinterpret_cast<char*>(dynamic_bytes), nullptr, 0, dynamic_cells, {}};

// Tensors that overlap share a region. Cells need no clearing, since visits from before the launch do not count.
void map_memory(std::vector<Tensor> tensors, unsigned dynamic_shared_bytes) {
    static std::vector<Cell> cells;
    std::sort(tensors.begin(), tensors.end(), [](auto& a, auto& b) { return a.view.data < b.view.data; });
    global_regions.clear();
    size_t cell_count = 0;
    for (auto first = tensors.begin(), last = first; first != tensors.end(); first = last) {
        Region region{first->view.data, first->end(), 3, nullptr, {}};
        for (; last != tensors.end() && last->view.data < region.end; last++) {
            region.end = std::max(region.end, last->end());
            region.cell_shift = std::min(region.cell_shift, __builtin_ctz(last->item_size));
        }
        if (!std::all_of(first, last, [](auto& tensor) { return tensor.is_contiguous(); })) {
            region.in_use.resize(region.cell_at(region.end));
            std::for_each(first, last, [&](auto& tensor) { tensor.mark(region, tensor.view.data); });
        }
        cell_count += region.cell_at(region.end);
        global_regions.push_back(std::move(region));
    }
    cells.resize(std::max(cells.size(), cell_count));
    Cell* next = cells.data();
    for (Region& region : global_regions) region.cells = std::exchange(next, next + region.cell_at(region.end));
    dynamic_region.end = dynamic_region.first + dynamic_shared_bytes;
    registers.dynamic_shared_bytes = dynamic_shared_bytes;
}

Region* tensor_region(const char* address) {
    for (Region& region : global_regions)
        if (address < region.end) return address >= region.first ? &region : nullptr;
    return nullptr;
}

Region* shared_region(const char* address) {
    if (address >= dynamic_region.first && address < dynamic_region.end) return &dynamic_region;
    auto found = std::partition_point(shared_regions.begin(), shared_regions.end(),
                                      [=](Region& region) { return region.end <= address; });
    return found != shared_regions.end() && address >= found->first ? &*found : nullptr;
}

void require_order(Access access, Visit earlier, const char* memory) {
    Access other = Access(earlier.access);
    if (earlier.time <= launch_time || (access == Access::atomic && other == Access::atomic)) return;
    if (access == Access::read_only || other == Access::read_only)
        fail("a read-only load of memory that the launch changes");
    if (finds_races && !happened_before(earlier.thread, earlier.time))
        fail("race in %s memory: this %s and the %s by thread %d of %s block", memory, access_names[int(access)],
             access_names[int(other)], int(earlier.thread), earlier.time <= block_time ? "another" : "the same");
}

void visit(Access access, Cell& cell, const char* memory) {
    bool changes = access == Access::write || access == Access::atomic;
    require_order(access, cell.change, memory);
    if (changes) require_order(access, cell.read, memory);
    // A visit that may be simultaneous with this one stays on record, since this thread's next access may race with it.
    Visit& last = changes ? cell.change : cell.read;
    if (happened_before(last.thread, last.time)) last = {now, uint64_t(running), uint64_t(access)};
}

[[gnu::noinline]] void check_memory(Access access, const char* address, size_t size, size_t alignment) {
    const char* name = access_names[int(access)];
    Region* region = tensor_region(address);
    bool is_shared = !region;
    auto holds_it = [=](Region& pinned) { return pinned.first <= address && address + size <= pinned.end; };
    if (is_shared && std::any_of(pinned_regions.begin(), pinned_regions.end(), holds_it)) return;
    if (is_shared) region = shared_region(address);
    if (!region || address + size > region->end) fail("out of bounds: a %zu-byte %s at %p", size, name, address);
    if (uintptr_t(address) & (alignment - 1)) fail("misaligned address: a %zu-byte %s at %p", size, name, address);
    if (is_shared && access == Access::read_only) fail("a read-only load of shared memory");
    for (size_t cell = region->cell_at(address), last = region->cell_at(address + size - 1); cell <= last; cell++) {
        if (!region->in_use.empty() && !region->in_use[cell])
            fail("out of bounds: a %zu-byte %s at %p, between a tensor's elements", size, name, address);
        Cell& history = region->cells[cell];
        if (is_shared && std::max(history.change.time, history.read.time) <= block_time) {
            history = {};
            region->first[cell] = char(undefined);  // nothing is left of what the last block kept here
        }
        visit(access, history, is_shared ? "shared" : "global");
    }
}

inline void check(Access access, const void* address, size_t size, size_t alignment) {
    bool is_private = uintptr_t(address) - uintptr_t(&private_memory) < sizeof private_memory;
    if (!is_private && kernel && !is_in_image(address) && address != &dynamic_shared)
        check_memory(access, static_cast<const char*>(address), size, alignment);
}

}  // namespace

unsigned char* const dynamic_shared = dynamic_bytes;

void* shared_at(unsigned address) {
    for (Region& region : shared_regions) {
        unsigned offset = address - unsigned(Bits(region.first));
        if (offset < region.end - region.first) return const_cast<char*>(region.first) + offset;
    }
    return dynamic_shared + int(address - unsigned(Bits(dynamic_shared)));
}

// Its address is a multiple of nothing larger than `alignment`, and no other variable lies near it.
void* allocate_shared(size_t size, size_t alignment) {
    char* first = static_cast<char*>(aligned_alloc(shared_gap, (size / shared_gap + 3) * shared_gap)) + alignment;
    auto place = std::partition_point(shared_regions.begin(), shared_regions.end(),
                                      [=](Region& region) { return region.first < first; });
    shared_regions.insert(place, {first, first + size, 0, new Cell[size](), {}});
    return first;
}

void check_access(Access access, const void* address, size_t size, size_t alignment) {
    check(access, address, size, alignment);
}

// Nothing reads what it fetches, so it need only touch a tensor.
void check_prefetch(Bits address, unsigned size) {
    const char* first = reinterpret_cast<const char*>(address);
    if (address % size) fail("misaligned address: a prefetch at %p", first);
    if (!tensor_region(first) && !tensor_region(first + size - 1)) fail("out of bounds: a prefetch at %p", first);
}

// Threads that order their accesses with fences and atomics do it in ways that are not followed.
void fence() { finds_races = false; }

// What g++ calls under -fsanitize=thread. It calls 16 bytes aligned if their address is a multiple of 8.
#define WATCH(size, alignment)                                                                                  \
    void __tsan_read##size(void* address) { check(Access::read, address, size, alignment); }                    \
    void __tsan_write##size(void* address) { check(Access::write, address, size, alignment); }                  \
    void __tsan_volatile_read##size(void* address) { check(Access::atomic, address, size, alignment); }         \
    void __tsan_volatile_write##size(void* address) { check(Access::atomic, address, size, alignment); }

extern "C" {
void __assertfail(const char* message, const char* file, unsigned line, const char*, size_t) {
    fail("%s:%u: Assertion `%s` failed", file, line, message);
}

WATCH(1, 1)
WATCH(2, 2)
WATCH(4, 4)
WATCH(8, 8)
WATCH(16, 8)
void __tsan_read_range(void* address, size_t size) { check(Access::read, address, size, 1); }
void __tsan_write_range(void* address, size_t size) { check(Access::write, address, size, 1); }
void __tsan_init() {}
}

}  // namespace emulator
