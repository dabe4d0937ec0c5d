// Running a kernel: on torch's CPU threads, or through the CUDA driver.
#include "runtime.h"

#include "bundles.h"
#include "choose.h"
#include "inquiry.h"
#include "ordering.h"
#include "pieces.h"
#include "replicas.h"

#include <alloca.h>
#include <kbuild/common/bare.h>
#include <kbuild/cpu/blocks.h>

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

Dim3 narrowed(Extent extent) { return {uint(extent.x), uint(extent.y), uint(extent.z)}; }

bool report(const Kernel& kernel, const Fault& fault) {
    if (fault.kind == Fault::none) return true;
    return succeeded(ask(glue.faults, "fault", "(sKN)", kernel.signature.parameters->name, kernel.checks,
                         PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&fault), sizeof fault)));
}

// The CPU.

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

// CUDA. The glue finds the driver and loads kernels.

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

// `most` is the largest grid for one launch.
bool submit_in_windows(const Kernel& kernel, const LoadedKernel& loaded, Dim3 grid, Dim3 block, Dim3 most, void** parameters) {
    Window window{{}, grid};
    Dim3& first = window.first;
    parameters[kernel.signature.parameters->count + 1] = &window;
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
    LoadedKernel loaded = load(kernel, nullptr, call.device);
    if (!loaded.function || !send(call.bundle)) return false;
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
        View& view = *reinterpret_cast<View*>(arguments + hazard.offset);
        uint scalars = uint((last_element(view) - view.data + hazard.element_size) / hazard.scalar_size);
        replicas[count] = {view.data, nullptr, threads, uint(replica_pitch(hazard, view)), scalars, uint(hazard.scalar_size)};
        if (!use_replicas(call, replicas[count++], view)) return false;
    }
    auto parameters = static_cast<void**>(alloca((record.count + 2) * sizeof(void*)));
    *point_at(parameters, record, arguments) = fault ? &fault : &loaded.site_texts;
    bool good = submit_in_windows(kernel, loaded, grid, block, most, parameters);
    for (int at = 0; good && at < count; at++) good = fold_in_order(kernel, call.device, replicas[at]);
    return good;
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
    LoadedKernel loaded = load(kernel, choice.variant, device);
    uint threads = choice.block.x * choice.block.y * choice.block.z;
    Room room = choice.variant ? choice.variant->room : Room{};
    room.needed += threads / 32 * room.for_each_warp;
    bool is_too_large = int(threads) > loaded.most_threads || room.needed > loaded.most_shared_bytes;
    if (choice.variant && loaded.function && is_too_large) {
        choice = {nullptr, grid, block, {}};
        loaded = load(kernel, nullptr, device);
    }
    if (!loaded.function) return false;
    const Variant* variant = choice.variant;
    if (variant && variant->persistent) {
        uint resident = loaded.resident_threads / threads;
        int last = kernel.signature.leading_dimensions - 1;
        choice.grid.x = last < 0 || !variant->tile[0] ? persistent_blocks(choice.grid.x, resident)
            : persistent_blocks(choice.grid.x, resident, variant->tile[0], positions_in(kernel.signature, arguments).sizes[last]);
    }
    char* meetings = nullptr;
    if (variant && variant->teams.may_span_blocks && driver.launch_cooperatively) span_blocks(choice, loaded.resident_threads);
    if (variant && variant->teams.width && choice.grid.y > 1) {
        meetings = allocate(call, DType::float32, true, {1, {int64(choice.grid.x * sizeof(Meeting) / 4)}}, true).data;
        if (call.failed) return false;
    }
    const Type& record = *kernel.signature.parameters;
    int planned = variant && variant->fold ? variant->tensor_count : 0;
    auto replicas = static_cast<Replicas*>(alloca(planned * sizeof(Replicas)));
    if (planned) arguments = memcpy(alloca(record.size), arguments, record.size);
    for (int index = 0; index < planned; index++) {
        const TensorLayout& layout = variant->tensors[index];
        View& view = const_cast<View&>(argument<View>(arguments, layout.offset));
        replicas[index] = plan_replicas(layout, view, block, choice);
        if (replicas[index].count > 1 && !use_replicas(call, replicas[index], view)) return false;
    }
    auto parameters = static_cast<void**>(alloca((record.count + 5) * sizeof(void*)));
    void** further = point_at(parameters, record, arguments);
    further[0] = fault ? &fault : &loaded.site_texts;
    if (!variant) return submit_in_windows(kernel, loaded, grid, block, max_grid, parameters);
    further[1] = &choice.extent;
    further[2] = &block;
    further[3] = &meetings;
    further[4] = reciprocals;
    int shared_bytes = variant->shared_bytes + min(room.needed + room.spare, loaded.most_shared_bytes);
    if (!submit(kernel, loaded, choice.grid, choice.block, shared_bytes, parameters, meetings)) return false;
    for (int index = 0; index < planned; index++)
        if (replicas[index].count > 1 && !fold(kernel, *variant, device, replicas[index])) return false;
    return true;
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

// Hand-written kernels.

int64 element_count(const View& view) {
    int64 count = 1;
    for (int dimension = 0; dimension < view.rank; dimension++) count *= view.size[dimension];
    return count;
}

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
        View& view = *reinterpret_cast<View*>(arguments + parameter.offset);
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
        View* view = reinterpret_cast<View*>(arguments + parameter.offset);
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
