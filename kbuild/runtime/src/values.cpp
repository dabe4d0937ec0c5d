// Python's values into a struct of arguments, and a host function's result back.
#include "runtime.h"

#include <kbuild/common/half.h>

namespace kb::host {
namespace {

// Where a value stands among the arguments. Only an error turns it into text.
struct Path {
    const Path* parent;
    const char* field;  // null for a member of a sequence
    int index;
};

PyObject* path_text(const Path& path) {
    if (!path.parent) return PyUnicode_FromString(path.field);
    PyObject* start = path_text(*path.parent);
    if (!start) return nullptr;
    PyObject* text = path.field ? PyUnicode_FromFormat("%U.%s", start, path.field)
                                : PyUnicode_FromFormat("%U[%d]", start, path.index);
    Py_DecRef(start);
    return text;
}

int bits_of(DType dtype) { return int(dtype) >> 8; }
bool is_signed_integer(DType dtype) { return (int(dtype) & 0xFF) == 0; }
bool is_unsigned_integer(DType dtype) { return (int(dtype) & 0xFF) == 1; }

bool read_integer(DType dtype, PyObject* value, char* out) {
    PyObject* whole = PyNumber_Index(value);
    if (!whole) return false;
    bool is_signed = is_signed_integer(dtype);
    uint64 number = is_signed ? uint64(PyLong_AsLongLong(whole)) : PyLong_AsUnsignedLongLong(whole);
    Py_DECREF(whole);
    if (number == ~0ull && PyErr_Occurred()) return false;
    int spare = 64 - bits_of(dtype);
    memcpy(out, &number, bits_of(dtype) / 8);
    return number == (is_signed ? uint64(int64(number << spare) >> spare) : number << spare >> spare);
}

bool read_scalar(DType dtype, PyObject* value, char* out) {
    if (is_signed_integer(dtype) || is_unsigned_integer(dtype)) return read_integer(dtype, value, out);
    if (dtype == DType::boolean) {
        int is_true = PyNumber_Check(value) ? PyObject_IsTrue(value) : -1;
        *out = is_true > 0;
        return is_true >= 0;
    }
    double number = PyFloat_AsDouble(value);
    if (dtype == DType::float32) *reinterpret_cast<float*>(out) = float(number);
    else if (dtype == DType::float64) *reinterpret_cast<double*>(out) = number;
    else if (dtype == DType::float16) *reinterpret_cast<half*>(out) = half::from(number);
    else if (dtype == DType::float8_e4m3fn) *reinterpret_cast<float8_e4m3fn*>(out) = float8_e4m3fn::from(number);
    else if (dtype == DType::float8_e5m2) *reinterpret_cast<float8_e5m2*>(out) = float8_e5m2::from(number);
    else *reinterpret_cast<bfloat16*>(out) = bfloat16::from(number);
    return number != -1 || !PyErr_Occurred();
}

PyObject* scalar_to_python(DType dtype, const char* value) {
    switch (dtype) {
        case DType::boolean: return PyBool_FromLong(*value);
        case DType::float16: return PyFloat_FromDouble(to_float(*reinterpret_cast<const half*>(value)));
        case DType::bfloat16: return PyFloat_FromDouble(to_float(*reinterpret_cast<const bfloat16*>(value)));
        case DType::float8_e4m3fn: return PyFloat_FromDouble(to_float(*reinterpret_cast<const float8_e4m3fn*>(value)));
        case DType::float8_e5m2: return PyFloat_FromDouble(to_float(*reinterpret_cast<const float8_e5m2*>(value)));
        case DType::float32: return PyFloat_FromDouble(*reinterpret_cast<const float*>(value));
        case DType::float64: return PyFloat_FromDouble(*reinterpret_cast<const double*>(value));
        default: break;
    }
    uint64 number = 0;
    memcpy(&number, value, bits_of(dtype) / 8);
    int spare = 64 - bits_of(dtype);
    return is_signed_integer(dtype) ? PyLong_FromLongLong(int64(number << spare) >> spare)
                                    : PyLong_FromUnsignedLongLong(number);
}

int tensors_in(const Type& type) {
    if (type.form == Type::tensor || type.form == Type::diff_tensor) return type.size / sizeof(View);
    if (type.form == Type::sequence) return type.count * tensors_in(*type.fields->type);
    int count = 0;
    for (int index = 0; type.fields && index < type.count; index++) count += tensors_in(*type.fields[index].type);
    return count;
}

// Takes a tuple or a list. Returns a new reference, as reading one member can run code that changes the list.
PyObject* as_tuple(PyObject* value) {
    if (PyTuple_Check(value)) return Py_NewRef(value);
    return PyList_Check(value) ? PyList_AsTuple(value) : nullptr;
}

PyObject* fields_from_dict(const Type& type, PyObject* dict) {
    if (PyDict_Size(dict) != type.count) return nullptr;
    auto member = [&](int index) {
#ifdef Py_GIL_DISABLED
        PyObject* value;  // not borrowed, since another thread may be changing the dict
        PyDict_GetItemStringRef(dict, type.fields[index].name, &value);
        return value;
#else
        return Py_XNewRef(PyDict_GetItemString(dict, type.fields[index].name));
#endif
    };
    return tuple_of(type.count, member);
}

struct Reader {
    Caller caller;
    const char* function;
    PyObject** next_tensor;

    bool read(const Type& type, PyObject* value, char* out, const Path& path) {
        switch (type.form) {
            case Type::scalar: return take_scalar(type, value, out) || reject("bad_scalar", type, value, path);
            case Type::address: return take_address(type, value, out) || reject("bad_pointer", type, value, path);
            case Type::tensor: return take_tensor(value, path);
            case Type::diff_tensor: return take_pair(type, value, path);
            case Type::optional: return value == Py_None ? skip_first(type) : read_first(type, value, out, path);
            case Type::tensor_or_number: return take_tensor_or_number(type, value, out, path);
            default: return read_members(type, value, out, path);
        }
    }

    bool read_first(const Type& flagged, PyObject* value, char* out, const Path& path) {
        out[flagged.fields[1].offset] = true;
        return read(*flagged.fields->type, value, out, path);
    }

    bool skip_first(const Type& flagged) {
        next_tensor += tensors_in(*flagged.fields->type);
        return true;
    }

    bool take_tensor_or_number(const Type& type, PyObject* value, char* out, const Path& path) {
        if (PyObject_TypeCheck(value, tensor_type)) return read_first(type, value, out, path);
        const Field& number = type.fields[2];
        return skip_first(type) && (take_scalar(*number.type, value, out + number.offset) ||
                                    reject("bad_tensor_or_number", *number.type, value, path));
    }

    // An operator would lose the gradient of a tensor that it took for a number.
    bool take_scalar(const Type& type, PyObject* value, char* out) {
        return (caller == Caller::raw || !PyObject_TypeCheck(value, tensor_type)) && read_scalar(type.dtype, value, out);
    }

    // Only an int: a tensor or an array of one integer would pass for the address that it holds.
    bool take_address(const Type& type, PyObject* value, char* out) {
        return PyLong_Check(value) && read_integer(type.dtype, value, out) && argument<uint64>(out, 0) % type.count == 0;
    }

    bool take_tensor(PyObject* value, const Path& path) {
        if (!is_plain(value) && !(caller == Caller::dispatcher && PyObject_TypeCheck(value, tensor_type))) {
            if (caller == Caller::eager ||
                !complain("check_tensor_type", "(sNO)", function, path_text(path), value))
                return false;
        }
        *next_tensor++ = Py_NewRef(value);
        return true;
    }

    bool take_pair(const Type& type, PyObject* value, const Path& path) {
        PyObject *primal = value, *gradient = Py_None;
        if (caller == Caller::raw && PyTuple_Check(value)) {
            Py_ssize_t count = PyTuple_Size(value);
            if (count != 1 && count != 2) return reject("bad_pair", type, value, path);
            primal = PyTuple_GetItem(value, 0);
            if (count == 2) gradient = PyTuple_GetItem(value, 1);
        } else if (caller == Caller::raw && !PyType_IsSubtype(Py_TYPE(value), tensor_type)) {
            return reject("bad_pair", type, value, path);
        }
        if (!take_tensor(primal, path)) return false;
        if (gradient != Py_None) return take_tensor(gradient, {&path, "grad", 0});
        next_tensor++;
        return true;
    }

    bool read_members(const Type& type, PyObject* value, char* out, const Path& path) {
        bool is_record = type.form == Type::record;
        PyObject* members = is_record && PyDict_Check(value) ? fields_from_dict(type, value) : as_tuple(value);
        bool good = (members && PyTuple_Size(members) == type.count) ||
                    reject(is_record ? "bad_struct" : "bad_sequence", type, value, path);
        for (int index = 0; good && index < type.count; index++) {
            Field member = member_of(type, index);
            good =
                read(*member.type, PyTuple_GetItem(members, index), out + member.offset, {&path, member.name, index});
        }
        Py_XDECREF(members);
        return good;
    }

    bool reject(const char* problem, const Type& type, PyObject* value, const Path& path) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;  // an interrupt
        PyErr_Clear();
        PyObject* detail =
            type.form == Type::record ? field_names(type) : PyLong_FromLong(type.count ? type.count : int(type.dtype));
        return detail && complain(problem, "(sNOsN)", function, path_text(path), value, type.name, detail);
    }
};

}  // namespace

PyObject* field_names(const Type& record) {
    return tuple_of(record.count, [&](int index) { return PyUnicode_InternFromString(record.fields[index].name); });
}

bool read_arguments(Caller caller, const Signature& signature, PyObject* const* values, char* arguments,
                    PyObject** tensors) {
    const Type& parameters = *signature.parameters;
    Reader reader{caller, parameters.name, tensors};
    for (int index = 0; index < parameters.count; index++) {
        const Field& parameter = parameters.fields[index];
        if (!reader.read(*parameter.type, values[index], arguments + parameter.offset, {nullptr, parameter.name, 0}))
            return false;
    }
    return true;
}

PyObject* to_python(const Call& call, const Type& type, const char* value) {
    const View* views = reinterpret_cast<const View*>(value);
    if (type.form == Type::scalar || type.form == Type::address) return scalar_to_python(type.dtype, value);
    if (type.form == Type::tensor) return Py_NewRef(tensor_in_slot(call, views->slot));
    if (type.form == Type::optional)
        return value[type.fields[1].offset] ? to_python(call, *type.fields->type, value) : Py_NewRef(Py_None);
    if (type.form == Type::diff_tensor)
        return PyTuple_Pack(2, tensor_in_slot(call, views[0].slot), tensor_in_slot(call, views[1].slot));
    return tuple_of(type.count, [&](int index) {
        Field member = member_of(type, index);
        return to_python(call, *member.type, value + member.offset);
    });
}

void unmet(Call& call, const char* message, int count, const Number* numbers) {
    call.failed = true;
    PyObject* values = tuple_of(count, [=](int index) {
        const Number& number = numbers[index];
        return number.kind == real      ? PyFloat_FromDouble(number.as_real)
               : number.kind == truth   ? PyBool_FromLong(number.as_integer)
               : number.kind == natural ? PyLong_FromUnsignedLongLong(number.as_integer)
                                        : PyLong_FromLongLong(number.as_integer);
    });
    complain("unmet", "(ssN)", call.signature->parameters->name, message, values);
}

}  // namespace kb::host
