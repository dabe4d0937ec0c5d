// The part of launch.cpp that checks and packs the arguments of a hand-written kernel, and runs it.
#pragma once

#include "runtime.h"

#include "driver.h"

#include <alloca.h>
#include <kbuild/common/bare.h>
#include <kbuild/cpu/blocks.h>

namespace kb::host {
namespace {

// The innermost dimension whose stride the kernel is not told, and is not what it must take it to be; or -1.
int unknown_stride(const View& view, int known, int item) {
    int64 expected = item;
    for (int dimension = view.rank - 1; dimension >= 0; dimension--) {
        bool is_known = known >> (max_rank + dimension) & 1 || known >> (max_rank + dimension - view.rank) & 1;
        if (view.size[dimension] == 1) continue;
        if (!is_known && view.stride[dimension] != expected) return dimension;
        expected = view.stride[dimension] * view.size[dimension];
    }
    return -1;
}

bool fits_32_bits(const View& view, int item) {
    int64 last = 0;
    for (int dimension = 0; dimension < view.rank; dimension++)
        last += (view.size[dimension] - 1) * view.stride[dimension] / item;
    return last <= __INT32_MAX__ && element_count(view) <= __INT32_MAX__;
}

bool check_bare_tensor(const char* kernel, const TensorParameter& parameter, const BareTensor& rules,
                       const View& view) {
    if (!view.slot || uint64(view.data) & (rules.alignment - 1))
        return complain("bad_address", "(ssKi)", kernel, parameter.path, view.data, rules.alignment);
    if (!(rules.known_strides || rules.is_narrow || rules.constant) || !element_count(view)) return true;
    int item = item_size(parameter.dtype),
        dimension = rules.known_strides ? unknown_stride(view, rules.known_strides, item) : -1;
    if (dimension >= 0) return complain("unknown_stride", "(ssi)", kernel, parameter.path, dimension);
    if (rules.is_narrow && !fits_32_bits(view, item))
        return complain("too_far_for_accessor", "(ss)", kernel, parameter.path);
    int64 bytes = element_count(view) * item;
    if (rules.constant && bytes > rules.constant_bytes)
        return complain("too_large_for_constant", "(ssLi)", kernel, parameter.path, bytes, rules.constant_bytes);
    return true;
}

// Queues the copies to the kernel's `__constant__` variables on the stream of its launch.
bool set_constants(const Kernel& kernel, int device, const char* arguments) {
    for (int index = 0; index < kernel.signature.tensor_count; index++) {
        const BareTensor& rules = kernel.bare->tensors[index];
        if (!rules.constant) continue;
        const TensorParameter& parameter = kernel.signature.tensors[index];
        const View& view = argument<View>(arguments, parameter.offset);
        void* stream = nullptr;
        if (!current_stream(device, &stream) ||
            !succeeded(ask(glue.driver, "set_constant", "(KsiKKL)", kernel.fatbin, rules.constant, device, stream,
                           view.data, element_count(view) * item_size(parameter.dtype))))
            return false;
    }
    return true;
}

bool call_on_cpu(const Kernel& kernel, void** parameters) {
    BareCall call{parameters};
    PyThreadState* thread = PyEval_SaveThread();
    kernel.cpu_code(CpuLaunch{&call}, 0, 1);
    PyEval_RestoreThread(thread);
    if (call.failed) PyErr_Format(PyExc_RuntimeError, "%s: %s", kernel.signature.parameters->name, call.failure);
    return !call.failed;
}

bool run_bare(const Kernel& kernel, int device, Extent grid, Extent block, const void* given) {
    const Bare& bare = *kernel.bare;
    const Signature& signature = kernel.signature;
    char* arguments =
        static_cast<char*>(memcpy(alloca(signature.parameters->size + 1), given, signature.parameters->size));
    for (int index = 0; index < signature.tensor_count; index++) {
        const TensorParameter& parameter = signature.tensors[index];
        View& view = view_at(arguments, parameter.offset);
        if (bare.tensors[index].is_optional && (!view.slot || !element_count(view)))
            view.data = nullptr;
        else if (parameter.use & Use::reads &&
                 !check_bare_tensor(signature.parameters->name, parameter, bare.tensors[index], view))
            return false;
    }
    char* packed = static_cast<char*>(__builtin_alloca_with_align(bare.packed_size + 1, 8 * bare_alignment));
    for (const Move* move = bare.moves; move < bare.moves + bare.move_count; move++) {
        int64 stride = move->shift ? argument<int64>(arguments, move->start) >> move->shift : 0;
        memcpy(packed + move->destination, move->shift ? reinterpret_cast<char*>(&stride) : arguments + move->start,
               move->size);
    }
    auto parameters = static_cast<void**>(alloca((bare.parameter_count + 1) * sizeof(void*)));
    for (int index = 0; index < bare.parameter_count; index++) parameters[index] = packed + bare.offsets[index];
    if (device == cpu_device) return call_on_cpu(kernel, parameters);
    uint shared_bytes = bare.shared_offset < 0 ? 0 : argument<uint>(arguments, bare.shared_offset);
    LoadedKernel loaded = load(kernel, nullptr, device);
    return loaded.function && set_constants(kernel, device, arguments) &&
           submit(kernel, loaded, narrowed(grid), narrowed(block), shared_bytes, parameters, bare.is_cooperative);
}

}  // namespace
}  // namespace kb::host
