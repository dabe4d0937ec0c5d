// Conversions of tensors and of torch's other values.
#pragma once

#include <kbuild/python/calls.h>
#include <kbuild/torch/tensor.h>

namespace kb::portable {

bool load_tensor(PyObject* source, at::Tensor& tensor);
py::object cast_tensor(const at::Tensor& tensor);
bool load_scalar(PyObject* source, c10::Scalar& value);
py::object cast_scalar(const c10::Scalar& value);
bool load_device(PyObject* source, std::optional<c10::Device>& device);
py::object cast_device(c10::Device device);
bool load_sizes(PyObject* source, std::vector<int64_t>& sizes);

// Each of these is one of a few constants in Python: `kind` is "dtype", "layout" or "memory_format".
bool load_constant(PyObject* source, const char* kind, int8_t& code);
py::object cast_constant(const char* kind, int8_t code);

template <>
struct Caster<at::Tensor> : ValueCaster<at::Tensor> {
    bool load(PyObject* source, bool) { return load_tensor(source, value); }
    static py::object cast(const at::Tensor& tensor, Policy, py::handle) { return cast_tensor(tensor); }
    static std::string name() { return "torch.Tensor"; }
};

template <>
struct Caster<c10::Scalar> : ValueCaster<c10::Scalar> {
    bool load(PyObject* source, bool) { return load_scalar(source, value); }
    static py::object cast(const c10::Scalar& value, Policy, py::handle) { return cast_scalar(value); }
    static std::string name() { return "Union[Number, torch.SymInt, torch.SymFloat, torch.SymBool]"; }
};

template <>
struct Caster<c10::Device> : LateCaster<c10::Device> {
    bool load(PyObject* source, bool) { return load_device(source, value); }
    static py::object cast(c10::Device device, Policy, py::handle) { return cast_device(device); }
    static std::string name() { return "torch.device"; }
};

template <>
struct Caster<c10::IntArrayRef> : ValueCaster<c10::IntArrayRef> {
    bool load(PyObject* source, bool) {
        if (!load_sizes(source, sizes)) return false;
        value = sizes;
        return true;
    }
    template <class Sizes>
    static py::object cast(const Sizes& sizes, Policy policy, py::handle parent) {
        return py::tuple(ListCaster<Sizes>::cast(sizes, policy, parent));
    }
    static std::string name() { return "tuple[int, ...]"; }
    std::vector<int64_t> sizes;
};

#define KB_DEFINE_CONSTANT_CASTER(Type, kind)                                                                 \
    template <>                                                                                               \
    struct Caster<Type> : ValueCaster<Type> {                                                                 \
        bool load(PyObject* source, bool) {                                                                   \
            int8_t code = 0;                                                                                  \
            bool is_loaded = load_constant(source, kind, code);                                               \
            value = static_cast<Type>(code);                                                                  \
            return is_loaded;                                                                                 \
        }                                                                                                     \
        static py::object cast(Type value, Policy, py::handle) { return cast_constant(kind, int8_t(value)); } \
        static std::string name() { return "torch." kind; }                                                   \
    };
KB_DEFINE_CONSTANT_CASTER(c10::ScalarType, "dtype")
KB_DEFINE_CONSTANT_CASTER(c10::MemoryFormat, "memory_format")
#undef KB_DEFINE_CONSTANT_CASTER

}  // namespace kb::portable
