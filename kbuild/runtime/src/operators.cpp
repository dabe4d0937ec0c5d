// What operators do without torch's dispatcher: the plain eager call, and launching a derivative as its primal was.
#include "runtime.h"

#include <alloca.h>

namespace kb::host {
namespace {

PyObject *interceptors, *is_grad_enabled, *forward_ad, *requires_grad_name, *dual_level_name;
PyTypeObject* record_type;

// Takes over a new reference. A failed question counts as yes, which only costs the slower way.
bool may_hold(PyObject* answer) {
    if (!answer) PyErr_Clear();
    bool holds = !answer || PyObject_IsTrue(answer);
    Py_XDECREF(answer);
    return holds;
}

// Whether a mode, transform, tracer or profiler expects to see each operator.
bool is_intercepted() {
    for (Py_ssize_t index = 0; index < Py_SIZE(interceptors); index++)
        if (may_hold(PyObject_CallNoArgs(PyTuple_GetItem(interceptors, index)))) return true;
    PyObject* level = PyObject_GetAttr(forward_ad, dual_level_name);
    if (!level) PyErr_Clear();
    bool duals_exist = !level || PyLong_AsLong(level) >= 0;
    Py_XDECREF(level);
    return duals_exist;
}

bool needs_gradient(const Call& call) {
    for (int index = 0; index < call.signature->tensor_count; index++)
        if (call.tensors[index] && may_hold(PyObject_GetAttr(call.tensors[index], requires_grad_name)))
            return may_hold(PyObject_CallNoArgs(is_grad_enabled));
    return false;
}

PyObject* misused(const char* function) { return PyErr_Format(PyExc_SystemError, "bad arguments for %s", function); }

const Callable* as_callable(PyObject* object) {
    return Py_TYPE(object) == callable_type ? reinterpret_cast<Callable*>(object) : nullptr;
}

// The operator's code, if `object` is one that takes `count` arguments.
const Function* as_entry_point(PyObject* object, Py_ssize_t count) {
    const Function* function = as_callable(object) ? as_callable(object)->function : nullptr;
    return function && function->is_operator && function->signature.parameters->count == count ? function : nullptr;
}

PyObject* call_with(PyObject* callee, PyObject* const* values, Py_ssize_t count) {
    PyObject* arguments = PyTuple_New(count);
    if (!arguments) return nullptr;
    for (Py_ssize_t index = 0; index < count; index++) PyTuple_SetItem(arguments, index, Py_NewRef(values[index]));
    PyObject* answer = PyObject_CallObject(callee, arguments);
    Py_DECREF(arguments);
    return answer;
}

// Null with no exception if the arguments are not plain tensors of this entry point's dtypes.
PyObject* try_entry_point(const Function& function, PyObject* with_autograd, PyObject* const* values) {
    const Signature& signature = function.signature;
    Frame frame(signature, alloca(Frame::size_for(signature)));
    if (!read_arguments(Caller::eager, signature, values, frame.arguments, frame.call.tensors) ||
        !view_tensors(frame.call, frame.arguments, true))
        return frame.close(nullptr);
    return frame.close(needs_gradient(frame.call) ? call_with(with_autograd, values, signature.parameters->count)
                                                  : frame.run(function));
}

PyObject* call_eagerly(PyObject* choices, PyObject* const* values, Py_ssize_t count) {
    for (Py_ssize_t index = is_intercepted() ? Py_SIZE(choices) : 1; index + 1 < Py_SIZE(choices); index += 2) {
        const Function* function = as_entry_point(PyTuple_GetItem(choices, index), count);
        if (!function) return misused("an operator");
        PyErr_Clear();  // a number that did not suit one dtype may suit the next
        if (PyObject* answer = try_entry_point(*function, PyTuple_GetItem(choices, index + 1), values)) return answer;
        if (PyErr_Occurred() && (index + 2 == Py_SIZE(choices) || !PyErr_ExceptionMatches(PyExc_TypeError)))
            return nullptr;
    }
    return call_with(PyTuple_GetItem(choices, 0), values, count);
}

PyMethodDef eager_definition = {"eager", PyCFunction(slot(call_eagerly)), METH_FASTCALL, nullptr};

PyObject* make_eager(PyObject*, PyObject* choices) { return PyCFunction_NewEx(&eager_definition, choices, nullptr); }

// One launch. After it comes its struct of arguments, whose Views keep their shapes but no tensors.
struct Record {
    PyObject_VAR_HEAD
    const Kernel* kernel;
    int device;
    Extent grid, block;

    char* arguments() { return reinterpret_cast<char*>(this + 1); }
};

PyObject* run_recorded(bool rehearsal, PyObject* const* values, Py_ssize_t count) {
    const Function* function = count ? as_entry_point(values[0], count - 1) : nullptr;
    if (!function) return misused("a record");
    Frame frame(function->signature, alloca(Frame::size_for(function->signature)));
    PyObject* record = nullptr;
    frame.call.record = &record;
    frame.call.rehearsal = rehearsal;
    bool ready = read_arguments(Caller::dispatcher, function->signature, values + 1, frame.arguments,
                                frame.call.tensors) &&
                 view_tensors(frame.call, frame.arguments);
    PyObject* result = frame.close(ready ? frame.run(*function) : nullptr);
    PyObject* answer = !result ? nullptr : rehearsal ? Py_NewRef(record) : PyTuple_Pack(2, result, record);
    Py_XDECREF(result);
    Py_XDECREF(record);
    return answer;
}

PyObject* record(PyObject*, PyObject* const* values, Py_ssize_t count) { return run_recorded(false, values, count); }
PyObject* rehearse(PyObject*, PyObject* const* values, Py_ssize_t count) { return run_recorded(true, values, count); }

PyObject* empty_for_slot(PyObject* object, PyObject* number) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Signature& signature = self.kernel->signature;
    long index = PyLong_AsLong(number);
    if (index < 0 || index >= signature.tensor_count) return misused("Record.empty");
    const TensorParameter* parameter = signature.tensors + index;
    const View& model = argument<View>(self.arguments(), parameter[parameter->use & Use::gradient ? -1 : 0].offset);
    return new_tensor(signature.parameters->name, parameter->dtype, self.device, shape_of(model));
}

// Takes a tensor or None for each of the call's slots.
bool fill_slots(Frame& frame, PyObject* tensors) {
    const Signature& signature = *frame.call.signature;
    for (int index = 0; index < signature.tensor_count; index++) {
        const TensorParameter& parameter = signature.tensors[index];
        PyObject* tensor = PyList_GetItem(tensors, index);
        View& view = *reinterpret_cast<View*>(frame.arguments + parameter.offset);
        bool is_gradient = parameter.use & Use::gradient;
        view.data = nullptr;
        view.slot = is_gradient ? 0 : index + 1;
        if (PyObject_TypeCheck(tensor, tensor_type)) frame.call.tensors[index] = Py_NewRef(tensor);
        else if (tensor != Py_None || (!is_gradient && parameter.use & (Use::reads | Use::writes))) return false;
    }
    return true;
}

PyObject* launch_again(PyObject* object, PyObject* const* values, Py_ssize_t count) {
    Record& self = *reinterpret_cast<Record*>(object);
    const Kernel* kernel = count == 2 && as_callable(values[0]) ? as_callable(values[0])->kernel : nullptr;
    const Signature& recorded = self.kernel->signature;
    if (!kernel || kernel->signature.parameters->size != recorded.parameters->size ||
        kernel->signature.tensor_count != recorded.tensor_count || !PyList_CheckExact(values[1]) ||
        Py_SIZE(values[1]) != recorded.tensor_count)
        return misused("Record.launch");
    Frame frame(kernel->signature, alloca(Frame::size_for(recorded)));
    memcpy(frame.arguments, self.arguments(), recorded.parameters->size);
    frame.call.device = self.device;
    if (!fill_slots(frame, values[1])) return frame.close(misused("Record.launch"));
    if (!view_tensors(frame.call, frame.arguments)) return frame.close(nullptr);
    launch(frame.call, *kernel, self.grid, self.block, frame.arguments);
    return frame.close(frame.call.failed ? nullptr : Py_NewRef(Py_None));
}

bool has_own_data(PyObject* tensor) {
    Strided strided;
    View view;
    int device;
    bool viewed = is_plain(tensor) && read_tensor(tensor, strided) && item_size(strided.dtype) &&
                  make_view(tensor, strided.dtype, view, device);
    PyErr_Clear();
    return viewed;
}

PyObject* is_unobserved(PyObject*, PyObject* const* values, Py_ssize_t count) {
    bool unobserved = !is_intercepted() && !may_hold(PyObject_CallNoArgs(is_grad_enabled));
    for (Py_ssize_t index = 0; unobserved && index < count; index++)
        unobserved = values[index] == Py_None || has_own_data(values[index]);
    return PyBool_FromLong(unobserved);
}

PyObject* runs_on(PyObject*, PyObject* object) {
    const Callable* callable = as_callable(object);
    const Kernel* kernel = !callable ? nullptr : callable->function ? callable->function->kernel : callable->kernel;
    if (!kernel) return misused("runs_on");
    return Py_BuildValue("{sNsN}", "cpu", PyBool_FromLong(!kernel->cpu.absence), "cuda",
                         PyBool_FromLong(!kernel->cuda.absence));
}

PyMethodDef record_methods[] = {
    {"empty", empty_for_slot, METH_O, "Takes a slot; gives a new tensor that fits it."},
    {"launch", PyCFunction(slot(launch_again)), METH_FASTCALL,
     "Takes a kernel with the same parameters, and a list of each slot's tensor or None."},
    {},
};

}  // namespace

PyMethodDef operator_functions[] = {
    {"make_eager", make_eager, METH_VARARGS,
     "Takes what calls the dispatcher, then each entry point and what calls it with autograd; gives a function."},
    {"record", PyCFunction(slot(record)), METH_FASTCALL,
     "Takes an entry point and its arguments; gives its result and the Record of its launch."},
    {"rehearse", PyCFunction(slot(rehearse)), METH_FASTCALL, "As `record`, but runs nothing, and gives the Record."},
    {"is_unobserved", PyCFunction(slot(is_unobserved)), METH_FASTCALL,
     "Whether neither autograd nor anything else would notice an operator's call on these tensors."},
    {"runs_on", runs_on, METH_O, "For each type of device, whether a kernel or entry point has code for it."},
    {},
};

bool connect_operators() {
    PyType_Slot record_slots[] = {{Py_tp_methods, record_methods}, {}};
    PyObject* found = ask_glue("eager_tests", "()");  // kept for good
    return found && PyArg_ParseTuple(found, "OOO", &interceptors, &is_grad_enabled, &forward_ad) &&
           (requires_grad_name = PyUnicode_InternFromString("requires_grad")) &&
           (dual_level_name = PyUnicode_InternFromString("_current_level")) &&
           (record_type = make_type("kbuild.Record", sizeof(Record), 1, 0, record_slots));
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
