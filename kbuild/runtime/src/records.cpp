// An operator's launch, kept so that its derivatives can be launched in the same way.
#include "runtime.h"

#include "ordering.h"

#include <alloca.h>
#include <kbuild/common/bare.h>

namespace kb::host {
namespace {

// From here on it pays to make an incoming gradient dense, since the optimiser's code needs that.
constexpr int64 fewest_to_make_dense = 1 << 17;
constexpr int64 most_shortcut_size = 0x7FFFFFFF;
// A broadcast input gets a gradient for each position, which the glue sums, if those are small beside the largest tensor.
constexpr double most_growth = 4, bytes_always_affordable = 16 << 20, bytes_worth_a_fixed_order = 1 << 30;
// On CUDA the kernel itself sums such a gradient, if there are many positions, many for each sum, and long rows of them.
constexpr int64 fewest_to_sum = 1 << 18, fewest_for_a_sum = 32, shortest_row = 64, shortest_ragged_row = 4096, widest_group = 8;
// A thread meets its own columns again only after a thousand ragged rows.
constexpr int64 fewest_ragged_rows = 4096;
constexpr int64 most_replica_bytes = 4 << 20;

PyTypeObject* record_type;
PyObject* copy_name;

// After it comes its struct of arguments, whose Views keep their shapes but no tensors.
// For a plain function, its Batch and the Span of each tensor follow.
struct Record {
    PyObject_VAR_HEAD
    const Kernel* kernel;
    int device;
    Extent grid, block;

    char* arguments() { return reinterpret_cast<char*>(this + 1); }
    Batch& batch() { return *reinterpret_cast<Batch*>(arguments() + kernel->signature.parameters->size); }
    Span* spans() { return reinterpret_cast<Span*>(&batch() + 1); }

    // A gradient has the shape of its tensor.
    int primal(int index) { return kernel->signature.tensors[index].use & Use::gradient ? index - 1 : index; }
    const View& view(int index) { return argument<View>(arguments(), kernel->signature.tensors[primal(index)].offset); }
    Shape shape(int index) { return shape_of(view(index)); }
    Span span(int index) { return spans()[primal(index)]; }
    bool is_batched(int index) { return kernel->signature.tensors[index].slice_rank >= 0; }

    double slice_bytes(int index) {
        return double(item_size(kernel->signature.tensors[index].dtype)) * element_count(view(index));
    }

    // Whether a gradient must keep its broadcast tensor's shape, so that positions add to it atomically.
    bool is_too_large_to_expand(int index) {
        if (!is_batched(index) || positions_in(batch(), span(index)) == batch().positions) return false;
        double most = bytes_always_affordable, bytes = slice_bytes(index) * batch().positions;
        for (int other = 0; other < kernel->signature.tensor_count; other++)
            if (other == primal(other) && is_batched(other) && view(other).slot)
                most = max(most, most_growth * slice_bytes(other) * positions_in(batch(), span(other)));
        return bytes > most && !(bytes <= bytes_worth_a_fixed_order && must_be_deterministic());
    }

    bool is_worth_summing(int index) {
        const Batch& own = batch();
        if (own.positions < fewest_to_sum || positions_in(own, span(index)) * fewest_for_a_sum > own.positions) return false;
        int64 row = 1;  // the innermost positions, as far as all tensors are broadcast alike
        for (int at = 0; at < own.ordered; row *= own.size[own.order[at++]])
            for (int other = 0; other < kernel->signature.tensor_count; other++)
                if ((span(other) >> own.order[at] ^ span(other) >> own.order[0]) & 1) return suits_groups(index, row);
        return true;
    }

    bool suits_groups(int index, int64 row) {
        if (row % widest_group == 0) return row >= shortest_row;
        bool has_columns = span(index) >> batch().order[0] & 1;
        return row >= shortest_ragged_row && (!has_columns || batch().positions / row >= fewest_ragged_rows);
    }

    // Null unless `object` is a kernel whose arguments are laid out as these are.
    const Kernel* relative(PyObject* object) {
        const Kernel* other = as_callable(object) ? as_callable(object)->kernel : nullptr;
        if (other && other->bare) return other->bare->launcher ? other : nullptr;  // it may have more after them
        bool fits = other && other->signature.parameters->size == kernel->signature.parameters->size &&
                    other->signature.tensor_count == kernel->signature.tensor_count;
        return fits ? other : nullptr;
    }

    // Starts a call with no tensors.
    void reopen(Frame& frame) {
        const Signature& signature = *frame.call.signature;
        memcpy(frame.arguments, arguments(), kernel->signature.parameters->size);
        frame.call.device = device;
        if (frame.call.batch) *frame.call.batch = batch();
        int count = kernel->signature.tensor_count;
        for (int index = count; index < signature.tensor_count; index++) frame.view(index) = {};
        for (int index = 0; index < count; index++) {
            frame.view(index).data = nullptr;
            frame.view(index).slot = index == primal(index) && view(index).slot ? index + 1 : 0;
        }
    }
};

PyObject* empty_for_slot(PyObject* object, PyObject* number) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Signature& signature = self.kernel->signature;
    long index = PyLong_AsLong(number);
    if (index < 0 || index >= signature.tensor_count) return misused("Record.empty");
    DType dtype = signature.tensors[index].dtype;
    if (!self.is_batched(index)) return new_tensor(signature.parameters->name, dtype, self.device, self.shape(index));
    Call call{&signature, nullptr, nullptr, self.device};
    call.batch = &self.batch();
    return new_batch_tensor(call, dtype, self.shape(index), self.span(index), 0);
}

// Saved tensors may come back through hooks, and must not add positions to those that were recorded.
bool view_again(Record& record, Frame& frame) {
    if (!view_tensors(frame.call, frame.arguments)) return false;
    const Batch* batch = frame.call.batch;
    if (!batch || (batch->rank == record.batch().rank && !memcmp(batch->size, record.batch().size, batch->rank * sizeof(int64))))
        return true;
    return complain("cannot_run", "(sis)", frame.call.signature->parameters->name, record.device,
                    "its saved tensors have other shapes");
}

// Takes a tensor, or None for one that the kernel can do without.
bool lend(Frame& frame, int index, PyObject* tensor) {
    int use = frame.call.signature->tensors[index].use;
    if (PyObject_TypeCheck(tensor, tensor_type)) return (frame.call.tensors[index] = Py_NewRef(tensor));
    bool is_needed = frame.view(index).slot && use & (Use::reads | Use::writes);
    return (tensor == Py_None && !is_needed) || misused("a Record");
}

PyObject* launch_again(PyObject* object, PyObject* const* values, Py_ssize_t count) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Kernel* kernel = count == 2 ? self.relative(values[0]) : nullptr;
    if (!kernel || !PyList_CheckExact(values[1]) || Py_SIZE(values[1]) != kernel->signature.tensor_count)
        return misused("Record.launch");
    Frame frame(kernel->signature, alloca(Frame::size_for(kernel->signature)));
    self.reopen(frame);
    for (int index = 0; index < kernel->signature.tensor_count; index++)
        if (!lend(frame, index, PyList_GetItem(values[1], index))) return frame.close(nullptr);
    if (!view_again(self, frame)) return frame.close(nullptr);
    launch(frame.call, *kernel, self.grid, self.block, frame.arguments);
    return frame.close(frame.call.failed ? nullptr : Py_NewRef(Py_None));
}

// The backward pass.

// Where one of the kernel's tensors comes from, as the glue packs it.
struct Route {
    enum Origin : uint8 { nowhere, saved, incoming, source } origin;
    uint8 position;  // among those of its origin

    bool is_wanted(PyObject* wanted) const { return origin == source && PyTuple_GetItem(wanted, position) == Py_True; }
};

bool suits_shortcut(Record& record, const Shortcut& shortcut) {
    for (int index = 0; index < record.kernel->signature.tensor_count; index++)
        for (int64 size : argument<View>(record.arguments(), record.kernel->signature.tensors[index].offset).size)
            if (size > most_shortcut_size) return false;
    return shortcut.suits(record.grid, record.block, record.arguments());
}

bool can_be_read_in_place(PyObject* gradient, const TensorParameter& parameter, int device) {
    View view;
    Strided strided;
    if (!make_view(gradient, parameter.dtype, view, strided, parameter.slice_rank) || strided.device != device) return false;
    if (parameter.slice_rank >= 0) return true;  // a plain function's variants take any strides
    bool is_dense = is_contiguous(view, item_size(parameter.dtype));
    if (parameter.use & Use::escapes) return is_dense && uint64(view.data) % 16 == 0;  // perhaps a pointer to vectors
    return is_dense || element_count(view) < fewest_to_make_dense;
}

// Returns the kernel a new tensor, with the contents of `model` unless that is None.
bool provide(Record& record, Frame& frame, int index, PyObject* model) {
    DType dtype = frame.call.signature->tensors[index].dtype;
    View& view = frame.view(index) = allocate(frame.call, dtype, false, record.shape(index), !record.is_batched(index));
    if (frame.call.failed || model == Py_None) return !frame.call.failed;
    return succeeded(PyObject_CallMethodObjArgs(tensor_in_slot(frame.call, view.slot), copy_name, model, nullptr));
}

bool provide_source(Record& record, Frame& frame, int index) {
    if (!record.is_too_large_to_expand(index)) return provide(record, frame, index, Py_None);
    Call& call = frame.call;
    DType dtype = call.signature->tensors[index].dtype;
    double bytes = record.slice_bytes(index) * positions_in(record.batch(), record.span(index));
    int64 replicas = max<int64>(int64(most_replica_bytes / bytes), 1);
    PyObject* tensor = new_batch_tensor(call, dtype, record.shape(index), record.span(index), replicas);
    frame.view(index) = adopt(call, tensor, dtype, record.view(index).rank);
    return !call.failed;
}

// For each of the kernel's tensors, the one that takes its place: its sum if it is to be summed, and else itself.
// Returns whether any is.
bool choose_sums(Record& record, const Shortcut* shortcut, const Route* routes, PyObject* wanted, int* places) {
    int count = record.kernel->signature.tensor_count;
    for (int index = 0; index < count; index++) places[index] = index;
    if (!shortcut || !shortcut->summing || record.device == cpu_device) return false;
    bool any = false;
    for (int place = count; place < shortcut->summing->signature.tensor_count; place++) {
        int index = shortcut->summed[place - count];
        if (!routes[index].is_wanted(wanted) || !record.view(index).slot || !record.is_worth_summing(index)) continue;
        if (!any && must_be_deterministic()) return false;
        places[index] = place;
        any = true;
    }
    return any;
}

bool provide_sum(Record& record, Frame& frame, int index, int place) {
    DType dtype = frame.call.signature->tensors[place].dtype;
    PyObject* tensor = new_batch_tensor(frame.call, dtype, record.shape(index), record.span(index), 0);
    frame.view(place) = adopt(frame.call, tensor, dtype, record.view(index).rank);
    if (!frame.call.failed) zero_fill(frame.call, frame.view(place));
    return !frame.call.failed;
}

// `given` is what its route leads to.
bool fill_slot(Record& record, Frame& frame, int index, Route::Origin origin, PyObject* given) {
    const TensorParameter& parameter = frame.call.signature->tensors[index];
    if (origin == Route::source) return given != Py_True || provide_source(record, frame, index);
    if (given == Py_None && parameter.use & Use::gradient) return true;
    bool needs_its_own = parameter.use & Use::writes ||
                         (origin == Route::incoming && !can_be_read_in_place(given, parameter, record.device));
    return needs_its_own ? provide(record, frame, index, given) : lend(frame, index, given);
}

bool run_backward(Record& record, Frame& frame, const Kernel& kernel, const Shortcut* shortcut, const Route* routes,
                  const int* places, PyObject* const* origins) {
    Call& call = frame.call;
    int count = record.kernel->signature.tensor_count;
    for (int index = 0; index < count; index++) {
        if (places[index] != index) {
            if (!provide_sum(record, frame, index, places[index])) return false;
            continue;
        }
        if (!record.view(index).slot) continue;  // it was None, or a number
        auto [origin, position] = routes[index];
        PyObject* given = origin ? PyTuple_GetItem(origins[origin - 1], position) : Py_None;
        if (!given || !fill_slot(record, frame, index, origin, given)) return false;
        // A hand-written kernel cannot tell that a gradient is absent. And if an output is read back, derivatives pass
        // through its gradient even when the caller did not use it.
        bool is_read_back = origin == Route::incoming && record.kernel->signature.tensors[index - 1].use & Use::reads;
        if ((kernel.bare || is_read_back) && origin > Route::saved && !call.tensors[index] && !frame.view(index).slot) {
            if (!provide(record, frame, index, Py_None)) return false;
            if (origin == Route::incoming) zero_fill(call, frame.view(index));
            if (call.failed) return false;
        }
    }
    if (!view_again(record, frame)) return false;
    if (call.device != record.device)
        return complain("cannot_run", "(sis)", kernel.signature.parameters->name, record.device,
                        "its saved tensors are on another device");
    for (int index = 0; index < count && !call.failed; index++)
        if (routes[index].origin == Route::source && frame.view(index).slot &&
            !(shortcut && shortcut->covers[index] && shortcut->covers[index](record.grid, record.block, frame.arguments)))
            zero_fill(call, frame.view(index));
    if (call.failed) return false;
    if (kernel.bare) kernel.bare->launcher->run(call, frame.arguments, nullptr);
    else launch(call, kernel, record.grid, record.block, frame.arguments);
    return !call.failed;
}

PyObject* gradients_by_position(Frame& frame, const Route* routes, const int* places, int count, PyObject* wanted) {
    PyObject* answer = tuple_of(Py_SIZE(wanted), [](int) { return Py_NewRef(Py_None); });
    for (int index = 0; answer && index < count; index++)
        if (routes[index].is_wanted(wanted))
            PyTuple_SetItem(answer, routes[index].position,
                            Py_NewRef(tensor_in_slot(frame.call, frame.view(places[index]).slot)));
    return answer;
}

PyObject* backward(PyObject* object, PyObject* const* values, Py_ssize_t count) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Kernel* general = count == 5 ? self.relative(values[0]) : nullptr;
    if (!general || !PyBytes_Check(values[1]) || !PyTuple_Check(values[4]) ||
        size_t(Py_SIZE(values[1])) != general->signature.tensor_count * sizeof(Route))
        return misused("Record.backward");
    const Shortcut* shortcut = general->shortcut;
    auto routes = reinterpret_cast<const Route*>(PyBytes_AsString(values[1]));
    if (shortcut && !suits_shortcut(self, *shortcut)) shortcut = nullptr;
    int tensors = general->signature.tensor_count, *places = static_cast<int*>(alloca(tensors * sizeof(int)));
    bool sums = choose_sums(self, shortcut, routes, values[4], places);
    for (int index = 0; shortcut && self.kernel->signature.leading_dimensions && index < tensors; index++) {
        if (routes[index].is_wanted(values[4]) && places[index] == index && self.is_too_large_to_expand(index))
            shortcut = nullptr;
    }
    for (int index = 0; !shortcut && index < tensors; index++) places[index] = index;
    const Kernel& kernel = !shortcut ? *general : sums ? *shortcut->summing : *shortcut->kernel;
    Frame frame(kernel.signature, alloca(Frame::size_for(kernel.signature)));
    self.reopen(frame);
    bool ran = run_backward(self, frame, kernel, shortcut, routes, places, values + 2);
    return frame.close(ran ? gradients_by_position(frame, routes, places, tensors, values[4]) : nullptr);
}

PyMethodDef record_methods[] = {
    {"empty", empty_for_slot, METH_O, "Takes a slot; returns a new tensor that fits it."},
    {"launch", PyCFunction(slot(launch_again)), METH_FASTCALL,
     "Takes a kernel with the same parameters, and a list of each slot's tensor or None."},
    {"backward", PyCFunction(slot(backward)), METH_FASTCALL,
     "Takes the kernel's .bwd, each slot's route, and tuples of the saved tensors, the outputs' gradients and whether "
     "each argument needs one; returns each argument's gradient or None."},
    {},
};

}  // namespace

bool connect_records() {
    PyType_Slot slots[] = {{Py_tp_methods, record_methods}, {}};
    return (copy_name = PyUnicode_InternFromString("copy_")) &&
           (record_type = make_type("kbuild.Record", sizeof(Record), 1, 0, slots));
}

PyObject* make_record(const Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments) {
    const Signature& signature = kernel.signature;
    size_t of_batch = call.batch ? sizeof(Batch) + signature.tensor_count * sizeof(Span) : 0;
    PyObject* made = PyType_GenericAlloc(record_type, signature.parameters->size + of_batch);
    if (!made) return nullptr;
    Record& record = *reinterpret_cast<Record*>(made);
    record.kernel = &kernel;
    record.device = call.device;
    record.grid = grid;
    record.block = block;
    memcpy(record.arguments(), arguments, signature.parameters->size);
    if (!call.batch) return made;
    record.batch() = *call.batch;
    for (int index = 0; index < signature.tensor_count; index++) {
        int slot = record.view(index).slot;
        record.spans()[index] = slot > 0 && record.is_batched(index) ? span_of(*call.batch, call.batch->leading(slot)) : ~Span(0);
    }
    return made;
}

}  // namespace kb::host
