// The extension module, and the objects that Python calls.
#include "runtime.h"

#include <alloca.h>
#include <structmember.h>

namespace kb::host {

Glue glue;
PyTypeObject *tensor_type, *parameter_type, *callable_type;

PyObject* ask(PyObject* module, const char* function, const char* format, ...) {
    va_list values;
    va_start(values, format);
    PyObject* arguments = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject* callee = arguments ? PyObject_GetAttrString(module, function) : nullptr;
    PyObject* answer = callee ? PyObject_CallObject(callee, arguments) : nullptr;
    Py_DecRef(callee);
    Py_DecRef(arguments);
    return answer;
}

PyTypeObject* make_type(const char* name, int size, int item_size, unsigned flags, PyType_Slot* slots) {
    PyType_Spec spec{name, size, item_size, unsigned(flags | Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION),
                     slots};
    return reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
}

PyObject* Frame::run(const Function& function) {
    if ((call.batch && !arrange_batch(call)) || !choose_device(call, function.kernel) ||
        !check_layouts(call, function.signature, arguments)) return nullptr;
    char* result = static_cast<char*>(alloca(function.result ? function.result->size : 1));
    function.run(call, arguments, result);
    // An operator writes only in its launch, which has announced that.
    if (call.failed || !(function.is_operator || mark_written(call, function.signature, arguments))) return nullptr;
    return function.result ? to_python(call, *function.result, result) : Py_NewRef(Py_None);
}

PyObject* Frame::close(PyObject* answer) {
    for (int index = 0; index < call.signature->tensor_count; index++) Py_XDECREF(call.tensors[index]);
    return finish(call, answer);
}

namespace {

constexpr unsigned has_vectorcall = 1u << 11;
constexpr size_t positional_mask = ~size_t(0) >> 1;

// A kernel with its arguments. After it come its tensors, and then its struct of arguments.
struct Launch {
    PyObject_VAR_HEAD
    const Kernel* kernel;
    bool used;

    PyObject** tensors() { return reinterpret_cast<PyObject**>(this + 1); }
    char* arguments() { return reinterpret_cast<char*>(tensors() + kernel->signature.tensor_count); }
};

PyTypeObject* launch_type;
PyObject *raw_launch_names, *total_launch_names, *exported;

int position_of(PyObject* names, int count, PyObject* name, int guess) {
    if (guess < count && PyTuple_GetItem(names, guess) == name) return guess;
    for (int index = 0; index < count; index++)
        if (PyTuple_GetItem(names, index) == name) return index;
    for (int index = 0; index < count; index++)
        if (!PyUnicode_Compare(PyTuple_GetItem(names, index), name)) return index;
    return -1;
}

// Puts a call's values in the order of `names`.
bool arrange(const char* function, PyObject* names, bool keywords_only, PyObject* const* values, int positional,
             PyObject* keywords, PyObject** ordered) {
    int count = int(Py_SIZE(names)), named = keywords ? int(Py_SIZE(keywords)) : 0;
    bool good = positional + named == count && !(keywords_only && positional);
    for (int index = 0; good && index < count; index++) ordered[index] = index < positional ? values[index] : nullptr;
    for (int index = positional; good && index < count; index++) {
        int position = position_of(names, count, PyTuple_GetItem(keywords, index - positional), index);
        good = position >= 0 && !ordered[position];
        if (good) ordered[position] = values[index];
    }
    if (good) return true;
    PyErr_Clear();
    return complain("bad_arguments", "(sOiiO)", function, names, keywords_only, positional,
                    keywords ? keywords : Py_None);
}

bool read_call(Callable& self, const Signature& signature, PyObject* const* values, size_t positional,
               PyObject* keywords, char* arguments, PyObject** tensors) {
    auto ordered = static_cast<PyObject**>(alloca(signature.parameters->count * sizeof(PyObject*)));
    Caller caller = self.function && self.function->is_operator ? Caller::dispatcher : Caller::raw;
    return arrange(signature.parameters->name, self.parameter_names, self.kernel, values,
                   int(positional & positional_mask), keywords, ordered) &&
           read_arguments(caller, signature, ordered, arguments, tensors);
}

// Only an operator shows in a trace.
bool reject_tracers(const Signature& signature) {
    return may_be_traced() && !complain("check_untraced", "(s)", signature.parameters->name);
}

PyObject* call_kernel(PyObject* object, PyObject* const* values, size_t positional, PyObject* keywords) {
    Callable& self = *reinterpret_cast<Callable*>(object);
    const Signature& signature = self.kernel->signature;
    if (signature.leading_dimensions) return misused("the kernel of a plain function");
    PyObject* made =
        PyType_GenericAlloc(launch_type, signature.tensor_count * sizeof(PyObject*) + signature.parameters->size);
    if (!made) return nullptr;
    Launch& launch = *reinterpret_cast<Launch*>(made);
    launch.kernel = self.kernel;
    if (read_call(self, signature, values, positional, keywords, launch.arguments(), launch.tensors())) return made;
    launch.used = true;
    Py_DECREF(made);
    return nullptr;
}

PyObject* call_function(PyObject* object, PyObject* const* values, size_t positional, PyObject* keywords) {
    Callable& self = *reinterpret_cast<Callable*>(object);
    const Function& function = *self.function;
    if (!function.is_operator && reject_tracers(function.signature)) return nullptr;
    Frame frame(function.signature, alloca(Frame::size_for(function.signature)));
    bool ready =
        read_call(self, function.signature, values, positional, keywords, frame.arguments, frame.call.tensors) &&
        view_tensors(frame.call, frame.arguments);
    return frame.close(ready ? frame.run(function) : nullptr);
}

// `tp_call`, for the few callers that do not use vectorcall.
PyObject* call_with_dict(PyObject* self, PyObject* positional, PyObject* named) {
    PyObject* keywords = named ? PySequence_Tuple(named) : PyTuple_New(0);
    if (!keywords) return nullptr;
    Py_ssize_t count = PyTuple_Size(positional), cursor = 0;
    PyObject **values = PyMem_New(PyObject*, count + PyTuple_Size(keywords) + 1), **next = values;
    for (Py_ssize_t index = 0; values && index < count; index++) *next++ = PyTuple_GetItem(positional, index);
    while (values && named && PyDict_Next(named, &cursor, nullptr, next)) next++;
    PyObject* answer =
        values ? reinterpret_cast<Callable*>(self)->call(self, values, count, keywords) : PyErr_NoMemory();
    PyMem_Free(values);
    Py_DecRef(keywords);
    return answer;
}

bool read_extent(const Kernel& kernel, PyObject* names, PyObject* const* values, int which, Extent& extent) {
    PyObject* value = values[which];
    int64* axes[] = {&extent.x, &extent.y, &extent.z};
    bool good = (PyTuple_CheckExact(value) || PyTuple_Check(value)) && Py_SIZE(value) == 3;
    for (int axis = 0; good && axis < 3; axis++)
        good = (*axes[axis] = PyLong_AsLongLong(PyTuple_GetItem(value, axis))) >= 0;
    if (good) return true;
    PyErr_Clear();
    return complain("bad_extent", "(sOO)", kernel.signature.parameters->name, PyTuple_GetItem(names, which), value);
}

int64 blocks_for(int64 threads, int64 block) { return threads && block ? (threads - 1) / block + 1 : threads; }

PyObject* start(PyObject* object, bool total, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    Launch& self = *reinterpret_cast<Launch*>(object);
    const Kernel& kernel = *self.kernel;
    __atomic_store_n(&self.used, true, __ATOMIC_RELAXED);
    if (reject_tracers(kernel.signature)) return nullptr;
    PyObject *names = total ? total_launch_names : raw_launch_names, *ordered[2];
    Extent block, grid;
    if (!arrange(total ? "launchTotal" : "launchRaw", names, false, values, int(positional), keywords, ordered) ||
        !read_extent(kernel, names, ordered, 0, block) || !read_extent(kernel, names, ordered, 1, grid))
        return nullptr;
    if (total) grid = {blocks_for(grid.x, block.x), blocks_for(grid.y, block.y), blocks_for(grid.z, block.z)};
    // A copy, since other threads may be running the same launch.
    size_t size = kernel.signature.parameters->size;
    char* arguments = static_cast<char*>(memcpy(alloca(size), self.arguments(), size));
    Call call{&kernel.signature, self.tensors(), nullptr, no_device};
    if (!view_tensors(call, arguments) || !choose_device(call, &kernel)) return finish(call, nullptr);
    launch(call, kernel, grid, block, arguments);
    return finish(call, call.failed ? nullptr : Py_NewRef(Py_None));
}

PyObject* launch_raw(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    return start(self, false, values, positional, keywords);
}

PyObject* launch_total(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    return start(self, true, values, positional, keywords);
}

PyObject* describe_launch(PyObject* self) {
    return PyUnicode_FromFormat("<launch of kernel %s: call launchRaw(blockSize, gridSize) to run it>",
                                reinterpret_cast<Launch*>(self)->kernel->signature.parameters->name);
}

int visit_launch(PyObject* object, visitproc visit, void* arg) {
    Launch& self = *reinterpret_cast<Launch*>(object);
    for (int index = 0; self.kernel && index < self.kernel->signature.tensor_count; index++)
        Py_VISIT(self.tensors()[index]);
    Py_VISIT(launch_type);
    return 0;
}

void warn_of_unused_launch(const Kernel& kernel) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!type && PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                                  "kernel %s was given arguments but never launched: call "
                                  "launchRaw() on the result",
                                  kernel.signature.parameters->name))
        PyErr_WriteUnraisable(nullptr);
    PyErr_Restore(type, value, traceback);
}

void free_launch(PyObject* object) {
    Launch& self = *reinterpret_cast<Launch*>(object);
    PyObject_GC_UnTrack(object);
    if (!self.used) warn_of_unused_launch(*self.kernel);
    for (int index = 0; index < self.kernel->signature.tensor_count; index++) Py_XDECREF(self.tensors()[index]);
    PyObject_GC_Del(object);
    Py_DECREF(launch_type);
}

PyMethodDef launch_methods[] = {
    {"launchRaw", PyCFunction(slot(launch_raw)), METH_FASTCALL | METH_KEYWORDS,
     "launchRaw($self, blockSize, gridSize)\n--\n\nRun the kernel on gridSize blocks of blockSize threads, each (x, y, "
     "z)."},
    {"launchTotal", PyCFunction(slot(launch_total)), METH_FASTCALL | METH_KEYWORDS,
     "launchTotal($self, blockSize, totalSize)\n--\n\nRun the kernel on the fewest blocks that hold totalSize "
     "threads."},
    {},
};

PyMemberDef callable_members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Callable, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Callable, attributes), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Callable, weak_references), READONLY, nullptr},
    {},
};

PyGetSetDef callable_properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};

bool append_callable(PyObject* list, const Kernel* kernel, const Function* function) {
    PyObject* made = PyType_GenericAlloc(callable_type, 0);
    if (!made) return false;
    Callable& self = *reinterpret_cast<Callable*>(made);
    self.call = kernel ? call_kernel : call_function;
    self.kernel = kernel;
    self.function = function;
    self.parameter_names = field_names(*(kernel ? kernel->signature : function->signature).parameters);
    bool done = self.parameter_names && !PyList_Append(list, made);
    Py_DecRef(made);
    return done;
}

PyObject* make_exports() {
    PyType_Slot launch_slots[] = {{Py_tp_methods, launch_methods},
                                  {Py_tp_repr, slot(describe_launch)},
                                  {Py_tp_traverse, slot(visit_launch)},
                                  {Py_tp_dealloc, slot(free_launch)},
                                  {}};
    PyType_Slot callable_slots[] = {
        {Py_tp_members, callable_members}, {Py_tp_getset, callable_properties}, {Py_tp_call, slot(call_with_dict)}, {}};
    PyObject* list;
    bool good =
        (launch_type = make_type("kbuild.Launch", sizeof(Launch), 1, Py_TPFLAGS_HAVE_GC, launch_slots)) &&
        (callable_type = make_type("kbuild.Callable", sizeof(Callable), 0, has_vectorcall, callable_slots)) &&
        (raw_launch_names =
             Py_BuildValue("(NN)", PyUnicode_InternFromString("blockSize"), PyUnicode_InternFromString("gridSize"))) &&
        (total_launch_names =
             Py_BuildValue("(NN)", PyUnicode_InternFromString("blockSize"), PyUnicode_InternFromString("totalSize"))) &&
        (list = PyList_New(0));
    for (auto kernel = exports.kernels; good && *kernel; kernel++) good = append_callable(list, *kernel, nullptr);
    for (auto function = exports.functions; good && *function; function++)
        good = append_callable(list, nullptr, *function);
    return good ? Py_BuildValue("(sN)", exports.description, list) : nullptr;
}

// A library is loaded once, however often it is imported, so every import shares the first one's objects.
PyObject* connect(PyObject*, PyObject* arguments) {
    if (!exported) {
        if (!PyArg_ParseTuple(arguments, "OOOOOO", &glue.bridge, &glue.driver, &glue.faults, &glue.errors,
                              &tensor_type, &parameter_type))
            return nullptr;
        Py_IncRef(arguments);  // kept for good
        if (connect_torch() && connect_threads() && connect_tensors() && connect_operators())
            exported = make_exports();
    }
    return Py_XNewRef(exported);
}

PyObject* borrow_cpu_code(PyObject*, PyObject* lender) {
    if (!cpu_lender) cpu_lender = Py_NewRef(lender);  // kept for good
    return Py_NewRef(Py_None);
}

PyObject* exports_address(PyObject*, PyObject*) { return PyLong_FromVoidPtr(const_cast<Exports*>(&exports)); }

int fill_module(PyObject* module) {
    return PyModule_AddStringConstant(module, "abi", abi_name) ? -1 : PyModule_AddFunctions(module, operator_functions);
}

PyMethodDef module_methods[] = {
    {"connect", connect, METH_VARARGS, "Takes the glue's modules, Tensor and Parameter; returns the exports."},
    {"borrow_cpu_code", borrow_cpu_code, METH_O, "Takes a function that gives another library's exports_address()."},
    {"note_fork", note_fork, METH_O, "In a forked process, takes the identifier of the thread that forked."},
    {"exports_address", exports_address, METH_NOARGS, nullptr},
    {}};
PyModuleDef_Slot module_slots[] = {{Py_mod_exec, slot(fill_module)},
#ifdef Py_GIL_DISABLED
                                   {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
                                   {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kbuild_extension", nullptr, 0, module_methods, module_slots};

}  // namespace
}  // namespace kb::host

PyMODINIT_FUNC PyInit__kbuild_extension() { return PyModuleDef_Init(&kb::host::definition); }
