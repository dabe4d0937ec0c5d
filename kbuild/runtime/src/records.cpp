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

PyTypeObject* record_type;
PyObject* copy_name;

// After it comes its struct of arguments, whose Views keep their shapes but no tensors.
struct Record {
    PyObject_VAR_HEAD
    const Kernel* kernel;
    int device;
    Extent grid, block;

    char* arguments() { return reinterpret_cast<char*>(this + 1); }

    // The shape of a parameter. A gradient has that of its tensor.
    Shape shape(int index) {
        const TensorParameter* parameter = kernel->signature.tensors + index;
        return shape_of(argument<View>(arguments(), parameter[parameter->use & Use::gradient ? -1 : 0].offset));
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
        for (int index = 0; index < signature.tensor_count; index++) {
            frame.view(index).data = nullptr;
            frame.view(index).slot = signature.tensors[index].use & Use::gradient ? 0 : index + 1;
        }
    }
};

PyObject* empty_for_slot(PyObject* object, PyObject* number) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Signature& signature = self.kernel->signature;
    long index = PyLong_AsLong(number);
    if (index < 0 || index >= signature.tensor_count) return misused("Record.empty");
    return new_tensor(signature.parameters->name, signature.tensors[index].dtype, self.device, self.shape(int(index)));
}

// Takes a tensor, or None for one that the kernel can do without.
bool lend(Frame& frame, int index, PyObject* tensor) {
    int use = frame.call.signature->tensors[index].use;
    if (PyObject_TypeCheck(tensor, tensor_type)) return (frame.call.tensors[index] = Py_NewRef(tensor));
    return (tensor == Py_None && (use & Use::gradient || !(use & (Use::reads | Use::writes)))) || misused("a Record");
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
    if (!view_tensors(frame.call, frame.arguments)) return frame.close(nullptr);
    launch(frame.call, *kernel, self.grid, self.block, frame.arguments);
    return frame.close(frame.call.failed ? nullptr : Py_NewRef(Py_None));
}

// The backward pass.

// Where one of the kernel's tensors comes from, as the glue packs it.
struct Route {
    enum Origin : uint8 { nowhere, saved, incoming, source } origin;
    uint8 position;  // among those of its origin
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
    if (!make_view(gradient, parameter.dtype, view, strided) || strided.device != device) return false;
    bool is_dense = is_contiguous(view, item_size(parameter.dtype));
    if (parameter.use & Use::escapes) return is_dense && uint64(view.data) % 16 == 0;  // perhaps a pointer to vectors
    int64 elements = 1;
    for (int64 size : view.size) elements *= size;
    return is_dense || elements < fewest_to_make_dense;
}

// Returns the kernel a new tensor, with the contents of `model` unless that is None.
bool provide(Record& record, Frame& frame, int index, PyObject* model) {
    View& view = frame.view(index) =
        allocate(frame.call, frame.call.signature->tensors[index].dtype, false, record.shape(index));
    if (frame.call.failed || model == Py_None) return !frame.call.failed;
    return succeeded(PyObject_CallMethodObjArgs(tensor_in_slot(frame.call, view.slot), copy_name, model, nullptr));
}

// `given` is what its route leads to.
bool fill_slot(Record& record, Frame& frame, int index, Route::Origin origin, PyObject* given) {
    const TensorParameter& parameter = frame.call.signature->tensors[index];
    if (origin == Route::source) return given != Py_True || provide(record, frame, index, Py_None);
    if (given == Py_None && parameter.use & Use::gradient) return true;
    bool needs_its_own = parameter.use & Use::writes ||
                         (origin == Route::incoming && !can_be_read_in_place(given, parameter, record.device));
    return needs_its_own ? provide(record, frame, index, given) : lend(frame, index, given);
}

bool run_backward(Record& record, Frame& frame, const Kernel& kernel, const Shortcut* shortcut, const Route* routes,
                  PyObject* const* origins) {
    Call& call = frame.call;
    int count = kernel.signature.tensor_count;
    for (int index = 0; index < count; index++) {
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
    if (!view_tensors(call, frame.arguments)) return false;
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

PyObject* gradients_by_position(Frame& frame, const Route* routes, PyObject* wanted) {
    PyObject* answer = tuple_of(Py_SIZE(wanted), [](int) { return Py_NewRef(Py_None); });
    for (int index = 0; answer && index < frame.call.signature->tensor_count; index++)
        if (routes[index].origin == Route::source && PyTuple_GetItem(wanted, routes[index].position) == Py_True)
            PyTuple_SetItem(answer, routes[index].position,
                            Py_NewRef(tensor_in_slot(frame.call, frame.view(index).slot)));
    return answer;
}

PyObject* backward(PyObject* object, PyObject* const* values, Py_ssize_t count) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Kernel* general = count == 5 ? self.relative(values[0]) : nullptr;
    if (!general || !PyBytes_Check(values[1]) || !PyTuple_Check(values[4]) ||
        size_t(Py_SIZE(values[1])) != general->signature.tensor_count * sizeof(Route))
        return misused("Record.backward");
    const Shortcut* shortcut = general->shortcut;
    if (shortcut && !suits_shortcut(self, *shortcut)) shortcut = nullptr;
    const Kernel& kernel = shortcut ? *shortcut->kernel : *general;
    auto routes = reinterpret_cast<const Route*>(PyBytes_AsString(values[1]));
    Frame frame(kernel.signature, alloca(Frame::size_for(kernel.signature)));
    self.reopen(frame);
    bool ran = run_backward(self, frame, kernel, shortcut, routes, values + 2);
    return frame.close(ran ? gradients_by_position(frame, routes, values[4]) : nullptr);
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

PyObject* make_record(const Kernel& kernel, int device, Extent grid, Extent block, const void* arguments) {
    PyObject* made = PyType_GenericAlloc(record_type, kernel.signature.parameters->size);
    if (!made) return nullptr;
    Record& record = *reinterpret_cast<Record*>(made);
    record.kernel = &kernel;
    record.device = device;
    record.grid = grid;
    record.block = block;
    memcpy(record.arguments(), arguments, kernel.signature.parameters->size);
    return made;
}

}  // namespace kb::host
