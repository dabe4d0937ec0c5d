// Python's objects, and the Python half of this runtime.
#include "internal.h"

__asm__(
    ".pushsection .rodata.kb_bridge_source\n"
    "kb_bridge_source: .incbin \"" KB_BRIDGE_FILE
    "\"\n"
    ".byte 0\n"
    ".popsection\n");
extern "C" __attribute__((visibility("hidden"))) const char kb_bridge_source[];

namespace kb::portable {

py::object bridge(const char* name) {
    // It has no initialiser, since a thread that waited for a static's guard while it held the GIL could deadlock.
    static std::atomic<PyObject*> members;
    if (!members) {
        py::dict fresh;
        fresh["__name__"] = "_kbuild_portable";
        fresh["__builtins__"] = py::module_::import("builtins");
        py::object code =
            py::detail::own(Py_CompileString(kb_bridge_source, "<kbuild's portable runtime>", Py_file_input));
        py::detail::own(PyEval_EvalCode(code.ptr(), fresh.ptr(), fresh.ptr()));
        PyObject* none_yet = nullptr;
        members.compare_exchange_strong(none_yet, fresh.release().ptr());
    }
    return py::detail::own(PyMapping_GetItemString(members, name));
}

std::shared_ptr<void> shared_reference(py::handle value) {
    return std::shared_ptr<void>(value.inc_ref().ptr(), [](void* pointer) {
        if (!Py_IsInitialized()) return;
        py::gil_scoped_acquire gil;
        Py_DecRef(static_cast<PyObject*>(pointer));
    });
}

}  // namespace kb::portable

namespace pybind11 {

gil_scoped_release::~gil_scoped_release() {
    PyEval_RestoreThread(state_);
    kb::portable::forget_shapes();
}

str::operator std::string() const {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(ptr(), &size);
    if (!text) throw error_already_set();
    return std::string(text, size);
}

iterator& iterator::operator++() {
    item_ = reinterpret_steal<object>(PyIter_Next(source_.ptr()));
    if (PyErr_Occurred()) throw error_already_set();
    return *this;
}

namespace detail {

object own(PyObject* result) {
    if (!result) throw error_already_set();
    return reinterpret_steal<object>(result);
}

ssize_t checked(ssize_t status) {
    if (status < 0) throw error_already_set();
    return status;
}

PyObject* accessor::ptr() const {
    if (!value_) value_ = own((is_attribute_ ? PyObject_GetAttr : PyObject_GetItem)(owner_.ptr(), key_.ptr()));
    return value_.ptr();
}

void accessor::assign(const object& value) {
    if (is_attribute_) {
        checked(PyObject_SetAttr(owner_.ptr(), key_.ptr(), value.ptr()));
    } else if (PyTuple_Check(owner_.ptr())) {  // which C++ fills after making it
        checked(PyTuple_SetItem(owner_.ptr(), key_.cast<ssize_t>(), value.inc_ref().ptr()));
    } else {
        checked(PyObject_SetItem(owner_.ptr(), key_.ptr(), value.ptr()));
    }
    value_ = object();
}

object converted(const object& value, bool (*check)(PyObject*), PyTypeObject* type, const char* name) {
    if (!value || check(value.ptr())) return value;
    if (type) return handle(reinterpret_cast<PyObject*>(type))(value);
    std::string found = str(value.attr("__class__").attr("__name__"));
    throw type_error("Object of type '" + found + "' is not an instance of '" + name + "'");
}

object call_object(handle callable, std::initializer_list<arg_v> values) {
    list positional;
    dict keywords;
    for (const arg_v& value : values) {
        if (value.name) {
            keywords[value.name] = value.value;
        } else {
            positional.append(value.value);
        }
    }
    PyObject* result = PyObject_Call(callable.ptr(), own(PyList_AsTuple(positional.ptr())).ptr(), keywords.ptr());
    kb::portable::forget_shapes();
    return own(result);
}

}  // namespace detail
}  // namespace pybind11
