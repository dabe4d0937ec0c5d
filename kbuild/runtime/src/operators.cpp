// What operators do without torch's dispatcher: the plain eager call, and recording its launch.
#include "runtime.h"

#include "bundles.h"

#include <alloca.h>

namespace kb::host {
namespace {

PyObject *interceptors, *keyed_interceptors, *is_grad_enabled, *is_inference, *is_tracing, *is_deterministic;
PyObject *forward_ad, *dual_level_name;

// Takes over a new reference. A failed question counts as yes, which only costs the slower way.
bool may_hold(PyObject* answer) {
    if (!answer) PyErr_Clear();
    bool holds = !answer || PyObject_IsTrue(answer);
    Py_XDECREF(answer);
    return holds;
}

bool any_holds(PyObject* tests) {
    for (Py_ssize_t index = 0; index < Py_SIZE(tests); index++)
        if (may_hold(PyObject_CallNoArgs(PyTuple_GetItem(tests, index)))) return true;
    return false;
}

// Whether a mode, transform, tracer or profiler expects to see each operator.
bool is_intercepted() {
    if (any_holds(interceptors) || (may_be_traced() && any_holds(keyed_interceptors))) return true;
    PyObject* level = PyObject_GetAttr(forward_ad, dual_level_name);
    if (!level) PyErr_Clear();
    bool duals_exist = !level || PyLong_AsLong(level) >= 0;
    Py_XDECREF(level);
    return duals_exist;
}

// The operator's code, if `object` is one that takes `count` arguments.
const Function* as_entry_point(PyObject* object, Py_ssize_t count) {
    const Function* function = as_callable(object) ? as_callable(object)->function : nullptr;
    return function && function->is_operator && function->signature.parameters->count == count ? function : nullptr;
}

PyObject* call_with(PyObject* callee, PyObject* const* values, Py_ssize_t count) {
    PyObject* arguments = tuple_of(count, [=](int index) { return Py_NewRef(values[index]); });
    if (!arguments) return nullptr;
    PyObject* answer = PyObject_CallObject(callee, arguments);
    Py_DECREF(arguments);
    return answer;
}

// Null with no exception if the arguments are not plain tensors of this entry point's dtypes.
PyObject* try_entry_point(const Function& function, PyObject* with_autograd, PyObject* const* values, Bundle* bundle) {
    const Signature& signature = function.signature;
    Frame frame(signature, alloca(Frame::size_for(signature)));
    frame.call.bundle = bundle;
    if (!read_arguments(Caller::eager, signature, values, frame.arguments, frame.call.tensors) ||
        !view_tensors(frame.call, frame.arguments, true))
        return frame.close(nullptr);
    if (!frame.call.requiring_grad || !grad_is_enabled()) return frame.close(frame.run(function));
    return frame.close(send(bundle) ? call_with(with_autograd, values, signature.parameters->count) : nullptr);
}

PyObject* call_one(PyObject* choices, bool is_watched, PyObject* const* values, Py_ssize_t count, Bundle* bundle) {
    for (Py_ssize_t index = is_watched ? Py_SIZE(choices) : 1; index + 1 < Py_SIZE(choices); index += 2) {
        const Function* function = as_entry_point(PyTuple_GetItem(choices, index), count);
        if (!function) return misused("an operator");
        PyErr_Clear();  // a number that did not suit one dtype may suit the next
        if (PyObject* answer = try_entry_point(*function, PyTuple_GetItem(choices, index + 1), values, bundle)) return answer;
        if (PyErr_Occurred() && (index + 2 == Py_SIZE(choices) || !PyErr_ExceptionMatches(PyExc_TypeError)))
            return nullptr;
    }
    return send(bundle) ? call_with(PyTuple_GetItem(choices, 0), values, count) : nullptr;
}

PyObject* call_eagerly(PyObject* choices, PyObject* const* values, Py_ssize_t count) {
    return call_one(choices, is_intercepted(), values, count, nullptr);
}

PyObject* call_each(PyObject*, PyObject* given) {
    PyObject *choices, *calls;
    if (!PyArg_ParseTuple(given, "O!O!", &PyTuple_Type, &choices, &PyTuple_Type, &calls)) return nullptr;
    PyObject* results = PyList_New(0);
    Py_ssize_t count = Py_SIZE(calls) ? PyTuple_Size(PyTuple_GetItem(calls, 0)) : 0;
    auto values = static_cast<PyObject**>(alloca(max<Py_ssize_t>(count, 1) * sizeof(PyObject*)));
    bool is_watched = is_intercepted(), good = results && count >= 0;
    Bundle bundle;
    for (Py_ssize_t call = 0; good && call < Py_SIZE(calls); call++) {
        for (Py_ssize_t index = 0; good && index < count; index++)
            good = (values[index] = PyTuple_GetItem(PyTuple_GetItem(calls, call), index));
        PyObject* result = good ? call_one(choices, is_watched, values, count, &bundle) : nullptr;
        good = result && !PyList_Append(results, result);
        Py_XDECREF(result);
    }
    // The calls before one that failed take effect, as they would in a loop.
    PyObject *type, *problem, *traceback;
    PyErr_Fetch(&type, &problem, &traceback);
    good &= send(&bundle);
    if (type) PyErr_Restore(type, problem, traceback);
    if (!good) Py_CLEAR(results);
    return results;
}

PyMethodDef eager_definition = {"eager", PyCFunction(slot(call_eagerly)), METH_FASTCALL, nullptr};

PyObject* make_eager(PyObject*, PyObject* choices) { return PyCFunction_NewEx(&eager_definition, choices, nullptr); }

PyObject* run_recorded(bool dry_run, PyObject* const* values, Py_ssize_t count) {
    const Function* function = count ? as_entry_point(values[0], count - 1) : nullptr;
    if (!function) return misused("a record");
    Frame frame(function->signature, alloca(Frame::size_for(function->signature)));
    PyObject* record = nullptr;
    frame.call.record = &record;
    frame.call.dry_run = dry_run;
    bool ready = read_arguments(Caller::dispatcher, function->signature, values + 1, frame.arguments,
                                frame.call.tensors) &&
                 view_tensors(frame.call, frame.arguments);
    PyObject* result = frame.close(ready ? frame.run(*function) : nullptr);
    PyObject* answer = !result ? nullptr : dry_run ? Py_NewRef(record) : PyTuple_Pack(2, result, record);
    Py_XDECREF(result);
    Py_XDECREF(record);
    return answer;
}

PyObject* record(PyObject*, PyObject* const* values, Py_ssize_t count) { return run_recorded(false, values, count); }
PyObject* dry_run(PyObject*, PyObject* const* values, Py_ssize_t count) { return run_recorded(true, values, count); }

bool has_own_data(PyObject* tensor) {
    Strided strided;
    View view;
    return is_plain(tensor) && make_view(tensor, DType::none, view, strided, 0);
}

PyObject* is_unobserved(PyObject*, PyObject* const* values, Py_ssize_t count) {
    bool unobserved = !is_intercepted() && !grad_is_enabled();
    for (Py_ssize_t index = 0; unobserved && index < count; index++)
        unobserved = values[index] == Py_None || has_own_data(values[index]);
    return PyBool_FromLong(unobserved);
}

PyObject* runs_on(PyObject*, PyObject* object) {
    const Callable* callable = as_callable(object);
    const Kernel* kernel = callable && callable->function ? callable->function->kernel : nullptr;
    if (!kernel) return misused("runs_on");
    return Py_BuildValue("{sNsN}", "cpu", PyBool_FromLong(!kernel->cpu.absence), "cuda",
                         PyBool_FromLong(!kernel->cuda.absence));
}

}  // namespace

PyMethodDef operator_functions[] = {
    {"make_eager", make_eager, METH_VARARGS,
     "Takes what calls the dispatcher, then each entry point and what calls it with autograd; returns a function."},
    {"call_each", call_each, METH_VARARGS,
     "Takes a tuple of what `make_eager` does, and a tuple of each call's arguments; returns a list of the results."},
    {"record", PyCFunction(slot(record)), METH_FASTCALL,
     "Takes an entry point and its arguments; returns its result and the Record of its launch."},
    {"dry_run", PyCFunction(slot(dry_run)), METH_FASTCALL, "As `record`, but runs nothing, and returns the Record."},
    {"is_unobserved", PyCFunction(slot(is_unobserved)), METH_FASTCALL,
     "Whether neither autograd nor anything else would notice an operator's call on these tensors."},
    {"runs_on", runs_on, METH_O, "For each type of device, whether an entry point has code for it."},
    {},
};

bool connect_operators() {
    PyObject* found = ask(glue.bridge, "eager_tests", "()");  // kept for good
    return found &&
           PyArg_ParseTuple(found, "OOOOOOOO", &interceptors, &keyed_interceptors, &is_grad_enabled, &is_inference,
                            &is_tracing, &is_deterministic, &forward_ad, &dual_level_name) &&
           connect_records();
}

bool grad_is_enabled() { return may_hold(PyObject_CallNoArgs(is_grad_enabled)); }
bool inference_is_enabled() { return may_hold(PyObject_CallNoArgs(is_inference)); }
bool is_jit_tracing() { return may_hold(PyObject_CallNoArgs(is_tracing)); }
bool must_be_deterministic() { return may_hold(PyObject_CallNoArgs(is_deterministic)); }

}  // namespace kb::host
