// The torch ABI's prelude: libtorch's tensors and pybind11, by their lightest headers. Needs nothing of torch's CUDA.
#define KB_USES_LIBTORCH
#include "runtime.h"

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>
#include <pybind11/pybind11.h>

namespace kb::host {

const char abi_name[] = "torch";

// The rest of the runtime is built for no exception to pass through it.
template <typename Action>
static bool guarded(Action action) {
    try {
        action();
        return true;
    } catch (pybind11::error_already_set& problem) {
        problem.restore();
    } catch (const c10::Error& problem) {
        PyErr_SetString(PyExc_RuntimeError, problem.what_without_backtrace());
    } catch (const std::exception& problem) {
        PyErr_SetString(PyExc_RuntimeError, problem.what());
    }
    return false;
}

static DType dtype_of(at::ScalarType type) {
    if (type == at::kBool) return DType::boolean;
    if (type == at::kBFloat16) return DType::bfloat16;
    if (type == at::kFloat8_e4m3fn) return DType::float8_e4m3fn;
    if (type == at::kFloat8_e5m2) return DType::float8_e5m2;
    int width = int(c10::elementSize(type)) * 8 << 8;
    if (c10::isFloatingType(type)) return DType(width | 2);
    return c10::isIntegralType(type, false) ? DType(width | !c10::isSignedType(type)) : DType::none;
}

static pybind11::handle implementation_name, raw_stream;  // kept for good

// As pybind11's caster for tensors does, whose header would triple the time that this file takes to compile.
static at::TensorBase unpack(PyObject* object) {
    void* implementation = PyLong_AsVoidPtr(pybind11::getattr(object, implementation_name).ptr());
    return at::TensorBase(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
        static_cast<c10::TensorImpl*>(implementation)));
}

bool connect_torch() {
    return (implementation_name = PyUnicode_InternFromString("_cdata")) &&
           (raw_stream = ask(glue.bridge, "raw_stream_getter", "()"));
}

bool read_tensor(PyObject* object, Strided& strided) {
    return guarded([&] {
        at::TensorBase tensor = unpack(object);
        strided.data = tensor.storage().data() ? static_cast<char*>(tensor.data_ptr()) : nullptr;
        bool is_cuda = tensor.is_cuda() && !raw_stream.is_none();  // ROCm's tensors claim to be CUDA's
        strided.device = is_cuda ? int(tensor.get_device()) : tensor.is_cpu() ? cpu_device : no_device;
        strided.dtype = dtype_of(tensor.scalar_type());
        strided.negated = tensor.is_neg();
        strided.requires_grad = tensor.requires_grad();
        strided.rank = int(tensor.dim());
        strided.size = tensor.sizes().data();
        strided.stride = tensor.strides().data();
    });
}

bool bump_version(PyObject* object, bool& has_version) {
    return guarded([&] {
        at::TensorBase tensor = unpack(object);
        c10::TensorImpl& implementation = *tensor.unsafeGetTensorImpl();
        if ((has_version = implementation.version_counter().enabled())) implementation.bump_version();
    });
}

bool current_stream(int device, void** stream) {
    PyObject* address = PyObject_CallFunction(raw_stream.ptr(), "i", device);
    if (address) *stream = PyLong_AsVoidPtr(address);
    return succeeded(address);
}

bool parallel_for(int64 count, Worker* worker, void* context) {
    try {
        at::parallel_for(0, count, 1, [&](int64_t first, int64_t last) { worker(first, last, context); });
        return true;
    } catch (const std::exception&) {
        return false;
    }
}

}  // namespace kb::host
