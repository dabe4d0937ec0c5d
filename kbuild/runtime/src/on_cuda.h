// The part of launch.cpp that queues a generated kernel on CUDA: a variant, or the kernel as it was written.
#pragma once

#include "runtime.h"

#include "bundles.h"
#include "choose.h"
#include "driver.h"
#include "ordering.h"
#include "pieces.h"
#include "replicas.h"

#include <alloca.h>

namespace kb::host {
namespace {

// Points the view at zeroed replicas, which last as long as the call.
bool use_replicas(Call& call, Replicas& replicas, View& view) {
    replicas.first = allocate(call, DType::float32, true, {1, {int64(replicas.count) * replicas.pitch / 4}}, true).data;
    view.data = replicas.first;
    view.size[max_rank - 1] = replicas.count;
    view.stride[max_rank - 1] = replicas.pitch;
    return !call.failed;
}

bool fold(const Kernel& kernel, const Variant& variant, int device, Replicas& replicas) {
    constexpr uint threads = 128, replicas_for_a_thread = 16;
    Dim3 grid{(replicas.scalars - 1) / threads + 1, (replicas.count - 1) / replicas_for_a_thread + 1, 1};
    void* parameters[] = {&replicas};
    return submit(kernel, load(kernel, variant.fold, device), grid, {threads, 1, 1}, 0, parameters);
}

// Points `parameters` at each of the kernel's own, and returns the place of the one that follows them.
void** point_at(void** parameters, const Type& record, const void* arguments) {
    for (int index = 0; index < record.count; index++) *parameters++ = (char*)arguments + record.fields[index].offset;
    return parameters;
}

// Launches the kernel as it was written, in windows of at most `most` blocks.
bool submit_as_written(const Kernel& kernel, int device, Dim3 grid, Dim3 block, Dim3 most, const void* arguments, void* fault) {
    LoadedKernel loaded = load(kernel, nullptr, device);
    const Type& record = *kernel.signature.parameters;
    Window window{{}, grid};
    auto parameters = static_cast<void**>(alloca((record.count + 2) * sizeof(void*)));
    void** further = point_at(parameters, record, arguments);
    further[0] = fault ? &fault : &loaded.site_texts;
    further[1] = &window;
    Dim3& first = window.first;
    for (first.z = 0; first.z < grid.z; first.z += most.z) {
        for (first.y = 0; first.y < grid.y; first.y += most.y) {
            for (first.x = 0; first.x < grid.x; first.x += most.x) {
                Dim3 part{min(grid.x - first.x, most.x), min(grid.y - first.y, most.y), min(grid.z - first.z, most.z)};
                if (!submit(kernel, loaded, part, block, kernel.shared_bytes, parameters)) return false;
            }
        }
    }
    return true;
}

bool fold_in_order(const Kernel& kernel, int device, Replicas replicas) {
    constexpr uint threads = 128, replicas_for_a_thread = 64;
    char* tensor = replicas.tensor;
    void* parameters[] = {&replicas};
    do {
        Dim3 grid{(replicas.scalars - 1) / threads + 1, min((replicas.count - 1) / replicas_for_a_thread + 1, max_grid.y), 1};
        replicas.tensor = grid.y > 1 ? nullptr : tensor;
        if (!submit(kernel, load(kernel, kernel.fold, device), grid, {threads, 1, 1}, 0, parameters)) return false;
        replicas.count = grid.y;
    } while (!replicas.tensor);
    return true;
}

// Runs the kernel as it was written, so few blocks at a time that each thread has a replica of each of `call.ordered`.
bool enqueue_in_order(Call& call, const Kernel& kernel, Dim3 grid, Dim3 block, int64 blocks, const void* given, void* fault) {
    const Type& record = *kernel.signature.parameters;
    if (!send(call.bundle)) return false;
    Dim3 most{uint(min<int64>(grid.x, blocks)), 1, 1};
    most.y = uint(min<int64>(min(grid.y, max_grid.y), blocks / most.x));
    most.z = uint(min<int64>(min(grid.z, max_grid.z), blocks / most.x / most.y));
    uint threads = most.x * most.y * most.z * block.x * block.y * block.z;
    char* arguments = static_cast<char*>(memcpy(alloca(record.size), given, record.size));
    Replicas replicas[64];
    int count = 0;
    for (int at = 0; at < 64; at++) {
        if (!(call.ordered >> at & 1)) continue;
        const Hazard& hazard = kernel.hazards[at];
        View& view = view_at(arguments, hazard.offset);
        uint scalars = uint((last_element(view) - view.data + hazard.element_size) / hazard.scalar_size);
        replicas[count] = {view.data, nullptr, threads, uint(replica_pitch(hazard, view)), scalars, uint(hazard.scalar_size)};
        if (!use_replicas(call, replicas[count++], view)) return false;
    }
    bool good = submit_as_written(kernel, call.device, grid, block, most, arguments, fault);
    for (int at = 0; good && at < count; at++) good = fold_in_order(kernel, call.device, replicas[at]);
    return good;
}

uint threads_of(const Choice& choice) { return choice.block.x * choice.block.y * choice.block.z; }

// The bytes of shared memory that a block needs beyond the variant's own.
int room_needed(const Choice& choice) {
    const Room& room = choice.variant->room;
    return room.needed + threads_of(choice) / 32 * room.for_each_warp;
}

// Sizes the chosen grid by how many threads the GPU can run at once.
void fit_grid(Choice& choice, const Signature& kernel, const LoadedKernel& loaded, const void* arguments) {
    const Variant& variant = *choice.variant;
    if (variant.persistent) {
        uint resident = loaded.resident_threads / threads_of(choice);
        int last = kernel.leading_dimensions - 1;
        choice.grid.x = !holds_columns(variant, arguments, last) ? persistent_blocks(choice.grid.x, resident)
            : blocks_for_columns(choice.grid.x, resident, variant.tile[0], positions_in(kernel, arguments).sizes[last]);
    }
    if (variant.teams.may_span_blocks && driver.launch_cooperatively) span_blocks(choice, loaded.resident_threads);
}

// `grid` and `block` are the user's.
bool enqueue_variant(Call& call, const Kernel& kernel, LoadedKernel& loaded, Choice& choice, Dim3 grid, Dim3 block,
                     const void* arguments, Reciprocal* reciprocals, void* fault) {
    const Variant& variant = *choice.variant;
    int shared_bytes = variant.shared_bytes + min(room_needed(choice) + variant.room.spare, loaded.most_shared_bytes);
    fit_grid(choice, kernel.signature, loaded, arguments);
    char* meetings = nullptr;
    if (variant.teams.width && choice.grid.y > 1) {
        meetings = allocate(call, DType::float32, true, {1, {int64(choice.grid.x * sizeof(Meeting) / 4)}}, true).data;
        if (call.failed) return false;
    }
    const Type& record = *kernel.signature.parameters;
    int planned = variant.fold ? variant.tensor_count : 0;
    auto replicas = static_cast<Replicas*>(alloca(planned * sizeof(Replicas)));
    if (planned) arguments = memcpy(alloca(record.size), arguments, record.size);
    for (int index = 0; index < planned; index++) {
        const TensorLayout& layout = variant.tensors[index];
        View& view = const_cast<View&>(argument<View>(arguments, layout.offset));
        replicas[index] = plan_replicas(layout, view, block, choice);
        if (replicas[index].count > 1 && !use_replicas(call, replicas[index], view)) return false;
    }
    auto parameters = static_cast<void**>(alloca((record.count + 5) * sizeof(void*)));
    void** further = point_at(parameters, record, arguments);
    further[0] = fault ? &fault : &loaded.site_texts;
    further[1] = &choice.extent;
    further[2] = &block;
    further[3] = &meetings;
    further[4] = reciprocals;
    if (!submit(kernel, loaded, choice.grid, choice.block, shared_bytes, parameters, meetings)) return false;
    for (int index = 0; index < planned; index++)
        if (replicas[index].count > 1 && !fold(kernel, variant, call.device, replicas[index])) return false;
    return true;
}

bool enqueue(Call& call, const Kernel& kernel, Dim3 grid, Dim3 block, const void* arguments, Verdict verdict, void* fault) {
    if (call.ordered) {
        if (int64 blocks = ordered_blocks(kernel, call.ordered, grid, block, arguments))
            return enqueue_in_order(call, kernel, grid, block, blocks, arguments, fault);
        const char* reason = kernel.hazards[__builtin_ctzll(call.ordered)].reason;
        if (!complain("not_deterministic", "(ss)", kernel.signature.parameters->name, reason)) return false;
    }
    int device = call.device;
    bool may_be_bundled = call.bundle && call.batch &&
        positions_in(kernel.signature, arguments).sizes[kernel.signature.leading_dimensions - 1] == endless_row;
    Reciprocal reciprocals[most_divisors];
    Choice choice = choose(verdict == unproved ? nullptr : kernel.variants, grid, block, arguments, may_be_bundled, reciprocals);
    if (may_be_bundled && choice.variant && choice.variant->bundled) {
        Bundle& bundle = *call.bundle;
        auto given = static_cast<const char*>(arguments);
        if (bundle.count && !bundle.has_room_for(*choice.variant, device, choice.grid.x, given) && !send(&bundle)) return false;
        bundle.add(kernel, *choice.variant, device, choice.grid.x, given);
        return true;
    }
    if (!send(call.bundle)) return false;
    if (choice.variant) {
        LoadedKernel loaded = load(kernel, choice.variant, device);
        if (!loaded.function) return false;
        if (int(threads_of(choice)) <= loaded.most_threads && room_needed(choice) <= loaded.most_shared_bytes)
            return enqueue_variant(call, kernel, loaded, choice, grid, block, arguments, reciprocals, fault);
    }
    return submit_as_written(kernel, device, grid, block, max_grid, arguments, fault);
}

bool run_on_cuda(Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments, Verdict verdict) {
    if (!kernel.waits) return enqueue(call, kernel, narrowed(grid), narrowed(block), arguments, verdict, nullptr);
    const char* name = kernel.signature.parameters->name;
    PyObject* buffer = ask(glue.faults, "fault_buffer", "(si)", name, call.device);
    Strided fault;
    bool clean = buffer && read_tensor(buffer, fault) &&
                 enqueue(call, kernel, narrowed(grid), narrowed(block), arguments, verdict, fault.data) &&
                 succeeded(ask(glue.faults, "check_fault_buffer", "(sKO)", name, kernel.checks, buffer));
    Py_DecRef(buffer);
    return clean;
}

}  // namespace
}  // namespace kb::host
