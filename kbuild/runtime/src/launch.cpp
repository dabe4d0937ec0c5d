// Checks a launch, and hands it to the CPU or to CUDA.
#include "runtime.h"

#include "bare_kernels.h"
#include "inquiry.h"
#include "on_cpu.h"
#include "on_cuda.h"
#include "ordering.h"
#include "pieces.h"

#include <alloca.h>

namespace kb::host {
namespace {

// CUDA's limits hold on the CPU too, so that what works on one works on the other.
bool within_limits(const Kernel& kernel, Extent grid, Extent block) {
    if (block.x <= 0 || block.y <= 0 || block.z <= 0 || block.x > max_block.x || block.y > max_block.y ||
        block.z > max_block.z || block.x * block.y * block.z > max_block_threads || grid.x > max_grid.x)
        return false;
    if (grid.y <= max_grid.y && grid.z <= max_grid.z) return true;
    return kernel.slides && grid.y <= max_axis_threads / block.y && grid.z <= max_axis_threads / block.z &&
           double(grid.x) * grid.y * grid.z < 0x1p62;
}

bool reject_extents(const Kernel& kernel, Extent grid, Extent block) {
    return complain("bad_launch", "(s(LLL)(LLL)i)", kernel.signature.parameters->name, grid.x, grid.y, grid.z,
                    block.x, block.y, block.z, kernel.slides);
}

// The same kernel in the library that `cpu_lender` builds.
const Kernel* borrowed(const Kernel& kernel) {
    static const Exports* kept;
    const Exports* lent = __atomic_load_n(&kept, __ATOMIC_ACQUIRE);
    if (!lent) {
        PyObject* address = PyObject_CallNoArgs(cpu_lender);
        if (address) lent = static_cast<const Exports*>(PyLong_AsVoidPtr(address));
        if (!succeeded(address) || !lent) return nullptr;
        __atomic_store_n(&kept, lent, __ATOMIC_RELEASE);
    }
    int index = 0;
    while (exports.all_kernels[index] != &kernel) index++;
    return lent->all_kernels[index];
}

bool lacks(const TensorParameter& parameter, const void* arguments) {
    const View* view = &argument<View>(arguments, parameter.offset);
    return parameter.use & Use::required && !view->slot && view[-1].slot;
}

bool lacks_gradients(const Signature& signature, const void* arguments) {
    for (int index = 0; index < signature.tensor_count; index++)
        if (lacks(signature.tensors[index], arguments)) return true;
    return false;
}

// Zeros stand in for each gradient that the kernel requires and the caller left out.
bool supply_gradients(Call& call, const Signature& signature, char* arguments) {
    for (int index = 0; index < signature.tensor_count && !call.failed; index++) {
        const TensorParameter& parameter = signature.tensors[index];
        View* view = &view_at(arguments, parameter.offset);
        if (lacks(parameter, arguments)) *view = allocate_like(call, parameter.dtype, true, view[-1], parameter.slice_rank < 0);
    }
    return !call.failed;
}

bool run(Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments, Verdict verdict, bool is_racy) {
    if (call.device == cpu_device) return run_on_cpu(kernel, grid, block, arguments, verdict, is_racy);
    return run_on_cuda(call, kernel, grid, block, arguments, verdict);
}

bool run_positions(Call& call, const Kernel& kernel, const void* slices, Verdict verdict, bool is_racy) {
    // Where each position may take long, small blocks spread the work better.
    const int64 block = !kernel.loops ? 256 : call.device == cpu_device ? 16 : 64;
    Pieces pieces(*call.batch, kernel.signature, slices, alloca(Pieces::size_for(*call.batch, kernel.signature)));
    do {
        Extent grid{(pieces.prepare() - 1) / block + 1, 1, 1};
        if (!run(call, kernel, grid, {block, 1, 1}, pieces.arguments, verdict, is_racy)) return false;
    } while (pieces.advance());
    return true;
}

bool try_launch(Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments) {
    const Signature& signature = kernel.signature;
    bool on_cpu = call.device == cpu_device;
    const Target& target = on_cpu ? kernel.cpu : kernel.cuda;
    if (target.absence) return complain("cannot_run", "(sis)", signature.parameters->name, call.device, target.absence);
    if ((grid.x | grid.y | grid.z | block.x | block.y | block.z) < 0) return reject_extents(kernel, grid, block);
    if (!grid.x || !grid.y || !grid.z || (call.batch && !call.batch->positions) || !has_work(signature, arguments))
        return true;
    if (!within_limits(kernel, grid, block)) return reject_extents(kernel, grid, block);
    Shared shared{};
    if (call.batch && !find_shared(call, signature, arguments, shared)) return false;
    const char* race = find_nondeterminism(kernel, grid, block, arguments, shared.tensors);
    bool needs_order = race && !on_cpu && must_be_deterministic();
    call.ordered = needs_order ? sums_to_order(kernel, grid, block, arguments, shared.tensors, race) : 0;
    if (needs_order && !call.ordered && !complain("not_deterministic", "(ss)", signature.parameters->name, race)) return false;
    if (!check_layouts(call, signature, arguments)) return false;
    const void* given = arguments;
    if (!kernel.bare && lacks_gradients(signature, arguments)) {
        char* copy = static_cast<char*>(memcpy(alloca(signature.parameters->size), arguments, signature.parameters->size));
        if (!supply_gradients(call, signature, copy)) return false;
        arguments = copy;
    }
    Verdict verdict = target.verdict ? Verdict(target.verdict(grid, block, arguments)) : proved;
    if (verdict != proved && !inquire(kernel, target, verdict, grid, block, arguments)) return false;
    // Autograd first: a kernel that faults has still written.
    if (!mark_written(call, signature, given)) return false;
    if (kernel.bare) return run_bare(kernel, call.device, grid, block, arguments);
    if (call.batch) return run_positions(call, kernel, arguments, shared.is_unforeseen ? unproved : verdict, race);
    return run(call, kernel, grid, block, arguments, verdict, race);
}

}  // namespace

bool send(Bundle* bundle) {
    if (!bundle || !bundle->count) return true;
    bundle->count = 0;
    const Kernel& kernel = *bundle->kernel;
    const Type& record = *kernel.signature.parameters;
    LoadedKernel loaded = load(kernel, bundle->variant->bundled, bundle->device);
    auto parameters = static_cast<void**>(alloca((record.count + 2) * sizeof(void*)));
    void** further = point_at(parameters, record, bundle->arguments);
    further[0] = &loaded.site_texts;
    further[1] = bundle->items;
    return submit(kernel, loaded, {bundle->blocks, 1, 1}, tiled_block, bundle->variant->shared_bytes, parameters);
}

PyObject* cpu_lender;

bool choose_device(Call& call, const Kernel* kernel) {
    if (call.device != no_device) return true;
    PyObject* device = ask(glue.bridge, "default_device", "(i)", !kernel || !kernel->cuda.absence);
    if (device) call.device = int(PyLong_AsLong(device));
    return succeeded(device);
}

void launch(Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments) {
    const Kernel* chosen = cpu_lender && call.device == cpu_device ? borrowed(kernel) : &kernel;
    call.failed = !chosen ||
                  (call.record && !(*call.record = make_record(call, kernel, grid, block, arguments))) ||
                  (!call.dry_run && !try_launch(call, *chosen, grid, block, arguments));
}

}  // namespace kb::host
