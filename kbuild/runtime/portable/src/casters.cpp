// The parts of the conversions that need no template.
#include "internal.h"

namespace kb::portable {

using py::detail::own;

// Whether Python has raised, which it then forgets.
static bool cleared_error() {
    if (!PyErr_Occurred()) return false;
    PyErr_Clear();
    return true;
}

// The source as an int, or null. A float never becomes one.
static py::object as_int(PyObject* source, bool convert) {
    if (PyLong_Check(source)) return py::reinterpret_borrow<py::object>(source);
    if (PyFloat_Check(source) || !(convert || PyIndex_Check(source))) return {};
    PyObject* number = PyNumber_Index(source);
    if (cleared_error() && convert && PyNumber_Check(source)) number = PyNumber_Long(source);
    cleared_error();
    return py::reinterpret_steal<py::object>(number);
}

bool load_signed(PyObject* source, bool convert, long long& value) {
    py::object number = as_int(source, convert);
    return number && ((value = PyLong_AsLongLong(number.ptr())) != -1 || !cleared_error());
}

bool load_unsigned(PyObject* source, bool convert, unsigned long long& value) {
    py::object number = as_int(source, convert);
    return number && ((value = PyLong_AsUnsignedLongLong(number.ptr())) != -1ull || !cleared_error());
}

bool load_float(PyObject* source, bool convert, double& value) {
    if (!convert && !PyFloat_Check(source) && !PyLong_Check(source)) return false;
    return (value = PyFloat_AsDouble(source)) != -1 || !cleared_error();
}

bool load_complex(PyObject* source, bool convert, std::complex<double>& value) {
    if (!PyComplex_Check(source) && !(convert && PyNumber_Check(source))) return false;
    PyObject* made = PyObject_CallFunctionObjArgs(reinterpret_cast<PyObject*>(&PyComplex_Type), source, nullptr);
    if (cleared_error()) return false;
    value = {PyComplex_RealAsDouble(made), PyComplex_ImagAsDouble(made)};
    Py_DecRef(made);
    return true;
}

bool load_bool(PyObject* source, bool convert, bool& value) {
    if (!PyBool_Check(source)) {
        bool is_allowed = convert || bridge("is_numpy_bool")(py::handle(source)).ptr() == Py_True;
        if (!is_allowed || !PyType_GetSlot(Py_TYPE(source), Py_nb_bool)) return false;
    }
    int truth = PyObject_IsTrue(source);
    value = truth > 0;
    return truth >= 0 || !cleared_error();
}

bool load_text(PyObject* source, std::string_view& value) {
    Py_ssize_t size;
    if (PyBytes_Check(source)) {
        value = {PyBytes_AsString(source), static_cast<size_t>(PyBytes_Size(source))};
    } else if (PyByteArray_Check(source)) {
        value = {PyByteArray_AsString(source), static_cast<size_t>(PyByteArray_Size(source))};
    } else if (const char* text = PyUnicode_Check(source) ? PyUnicode_AsUTF8AndSize(source, &size) : nullptr) {
        value = {text, static_cast<size_t>(size)};
    } else {
        cleared_error();
        return false;
    }
    return true;
}

py::object items_of_sequence(PyObject* source, bool convert) {
    if (PyUnicode_Check(source) || PyBytes_Check(source)) return {};
    if (!PySequence_Check(source) && !(convert && bridge("yields_items")(py::handle(source)).ptr() == Py_True))
        return {};
    return own(PySequence_Tuple(source));
}

py::object items_of_set(PyObject* source) {
    return PyAnySet_Check(source) ? own(PySequence_Tuple(source)) : py::object();
}

py::object items_of_dict(PyObject* source) {
    return PyDict_Check(source) ? own(PyList_AsTuple(own(PyDict_Items(source)).ptr())) : py::object();
}

std::string subscripted(const char* name, std::initializer_list<std::string> arguments) {
    std::string listed;
    for (const std::string& argument : arguments) listed += (listed.empty() ? "" : ", ") + argument;
    return name + ("[" + listed + "]");
}

void fail_to_cast(py::handle value, const std::string& name) {
    std::string type = py::str(value.attr("__class__"));
    throw py::cast_error("Unable to cast Python instance of type " + type + " to C++ type '" + name + "'");
}

// Tensors. The stable ABI converts them from 2.14 on. For the releases before that, which can change no more, the
// tensor follows its object's header, and libtorch_python wraps it.

static PyTypeObject* tensor_type() {
    static std::atomic<PyObject*> type;
    if (!type) type = bridge("TENSOR_TYPE").release().ptr();
    return reinterpret_cast<PyTypeObject*>(type.load());
}

bool load_tensor(PyObject* source, at::Tensor& tensor) {
    static auto* const convert = find_in_torch<AOTITorchError(void*, AtenTensorHandle*)>("torch_tensor_from_pyobject");
    if (!PyType_IsSubtype(Py_TYPE(source), tensor_type())) return false;
    AtenTensorHandle handle;
    if (convert) {
        require(convert, source, &handle);
    } else {
        require(aoti_torch_new_tensor_handle, reinterpret_cast<AtenTensorHandle>(source + 1), &handle);
    }
    tensor = at::Tensor::adopt_handle(handle);
    return true;
}

py::object cast_tensor(const at::Tensor& tensor) {
    static auto* const convert =
        find_in_torch<AOTITorchError(AtenTensorHandle, void*, PyObject**)>("torch_tensor_to_pyobject");
    if (!tensor.defined()) return py::none();
    if (convert) {
        PyObject* converted;
        require(convert, tensor.handle(), nullptr, &converted);
        return own(converted);
    }
    static auto* const wrap = reinterpret_cast<PyObject* (*)(AtenTensorHandle)>(
        dlsym(dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD), "_Z16THPVariable_WrapRKN2at10TensorBaseE"));
    TORCH_CHECK(wrap, "this torch cannot give a tensor to Python");
    return own(wrap(tensor.handle()));
}

// torch's other values.

bool load_scalar(PyObject* source, c10::Scalar& value) {
    long long integer;
    unsigned long long large;
    std::complex<double> pair;
    if (PyBool_Check(source)) {
        value = source == Py_True;
    } else if (PyFloat_Check(source)) {
        value = PyFloat_AsDouble(source);
    } else if (PyLong_Check(source) && load_signed(source, false, integer)) {
        value = integer;
    } else if (PyLong_Check(source) && load_unsigned(source, false, large)) {
        value = static_cast<uint64_t>(large);
    } else if (load_complex(source, false, pair)) {
        value = c10::complex<double>(pair);
    } else {
        return false;
    }
    return true;
}

py::object cast_scalar(const c10::Scalar& value) {
    if (value.isBoolean()) return py::bool_(value.toBool());
    if (value.isFloatingPoint()) return py::float_(value.toDouble());
    if (value.isComplex()) return py::cast(std::complex<double>(value.toComplexDouble()));
    return value.type() == c10::kUInt64 ? py::int_(value.toUInt64()) : py::int_(value.toLong());
}

bool load_device(PyObject* source, std::optional<c10::Device>& device) {
    if (!py::isinstance(source, py::object(bridge("torch").attr("device")))) return false;
    device.emplace(std::string(py::str(py::handle(source))));
    return true;
}

py::object cast_device(c10::Device device) { return bridge("torch").attr("device")(device.str()); }

bool load_sizes(PyObject* source, std::vector<int64_t>& sizes) {
    if (!PyTuple_Check(source) && !PyList_Check(source)) return false;
    for (py::handle item : py::handle(source)) {
        at::Tensor tensor;
        long long size;
        if (load_tensor(item.ptr(), tensor)) {
            size = tensor.item<int64_t>();
        } else if (!PyLong_Check(item.ptr()) || !load_signed(item.ptr(), false, size)) {
            return false;
        }
        sizes.push_back(size);
    }
    return true;
}

bool load_constant(PyObject* source, const char* kind, int8_t& code) {
    code = bridge("constant_code")(kind, py::handle(source)).cast<int8_t>();
    return code >= 0;
}

py::object cast_constant(const char* kind, int8_t code) { return bridge("constant")(kind, code); }

}  // namespace kb::portable
