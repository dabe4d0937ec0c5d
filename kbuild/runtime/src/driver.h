// The part of launch.cpp that calls the CUDA driver. The glue finds the driver and loads kernels.
#pragma once

#include "runtime.h"

#include <kbuild/common/bare.h>
#include <kbuild/common/variants.h>

namespace kb::host {
namespace {

struct {
    int (*launch_kernel)(void* function, uint grid_x, uint grid_y, uint grid_z, uint block_x, uint block_y,
                         uint block_z, uint shared_bytes, void* stream, void** parameters, void** extra);
    int (*launch_cooperatively)(void* function, uint grid_x, uint grid_y, uint grid_z, uint block_x, uint block_y,
                                uint block_z, uint shared_bytes, void* stream, void** parameters);
    int (*get_context)(void** context);
    int (*get_device)(int* device);  // of the current context
    int (*push_context)(void* context);
    int (*pop_context)(void** context);
} driver;

Mutex loaded_kernels;

// By value, since another thread may reuse the slot.
LoadedKernel load(const Kernel& kernel, const Variant* variant, int device) {
    LoadedKernel& cached = (variant ? variant->loaded : kernel.loaded)[device % loaded_kernel_slots];
    loaded_kernels.lock();
    LoadedKernel loaded = cached;
    loaded_kernels.unlock();
    if (loaded.function && loaded.device == device) return loaded;
    loaded = {device};
    Room room = variant ? variant->room : Room{};
    bool may_want_more = room.needed || room.for_each_warp || kernel.shared_bytes || (kernel.bare && kernel.bare->shared_offset >= 0);
    PyObject* found = ask(glue.driver, "load_kernel", "(sKsiiiiK)", kernel.signature.parameters->name, kernel.fatbin,
                          variant ? variant->symbol : kernel.cuda_symbol, device,
                          variant ? variant->shared_bytes : kernel.shared_bytes, room.needed + room.spare, may_want_more,
                          kernel.waits ? nullptr : kernel.checks);
    auto functions = decltype(driver){};
    if (found && PyArg_ParseTuple(found, "KKKKKKKKKKiii", &functions.launch_kernel, &functions.launch_cooperatively,
                                  &functions.get_context, &functions.get_device, &functions.push_context, &functions.pop_context,
                                  &loaded.context, &loaded.function, &loaded.handle, &loaded.site_texts,
                                  &loaded.resident_threads, &loaded.most_threads, &loaded.most_shared_bytes)) {
        loaded_kernels.lock();
        if (!driver.launch_kernel) driver = functions;  // once, since launches read it with no lock
        cached = loaded;
        loaded_kernels.unlock();
    }
    Py_DecRef(found);
    return loaded;
}

// As in CUDA's runtime, any context of the device will do. Failing that, a launch is made in its primary one.
bool suits(void* context, const LoadedKernel& loaded) {
    int device;
    return context == loaded.context || (context && !driver.get_device(&device) && device == loaded.device);
}

bool submit(const Kernel& kernel, const LoadedKernel& loaded, Dim3 grid, Dim3 block, uint shared_bytes, void** parameters,
            bool is_cooperative = false) {
    void *stream = nullptr, *context = nullptr;
    if (!loaded.function || !current_stream(loaded.device, &stream)) return false;
    PyThreadState* thread = PyEval_SaveThread();  // the driver waits when its queue is full
    int status = driver.get_context(&context);
    bool elsewhere = !suits(context, loaded);
    if (!status && elsewhere) status = driver.push_context(loaded.context);
    // The driver is quicker with a function, but any stream except the default one may have another context.
    void* function = !stream && (elsewhere || context == loaded.context) ? loaded.function : loaded.handle;
    if (!status) {
        if (is_cooperative)
            status = driver.launch_cooperatively(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                                 shared_bytes, stream, parameters);
        else
            status = driver.launch_kernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes,
                                          stream, parameters, nullptr);
        if (elsewhere) driver.pop_context(&context);
    }
    PyEval_RestoreThread(thread);
    return !status || succeeded(ask(glue.driver, "launch_failed", "(siiKII)", kernel.signature.parameters->name, status,
                                    loaded.device, loaded.handle, block.x * block.y * block.z, shared_bytes));
}

}  // namespace
}  // namespace kb::host
