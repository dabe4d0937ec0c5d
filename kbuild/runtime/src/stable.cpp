// The stable ABI's prelude: torch through DLPack's C exchange table, linked to nothing.
#include "runtime.h"

#include "dlpack.h"

namespace kb::host {

const char abi_name[] = "stable";

static const dlpack::ExchangeApi* exchange;
static int32_t (*torch_parallel_for)(int64_t first, int64_t last, int64_t grain, Worker* worker, void* context);
static bool (*native_is_neg)(const void* tensor);  // null unless the glue found that it can be called so
static PyObject *is_neg, *increment_version;

bool connect_torch() {
    PyObject *found = ask(glue.bridge, "stable_entry_points", "()"), *capsule;
    // `found` is kept for good, and with it all that it holds.
    if (!found ||
        !PyArg_ParseTuple(found, "OKKOO", &capsule, &torch_parallel_for, &native_is_neg, &is_neg, &increment_version))
        return false;
    exchange = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!exchange) return false;
    while (exchange && exchange->major != dlpack::major_version) exchange = exchange->prev_api;
    if (exchange && exchange->dltensor_from_py_object_no_sync) return true;
    PyErr_SetString(PyExc_ImportError, "this module was built for DLPack 1, which this torch does not offer");
    return false;
}

bool read_tensor(PyObject* tensor, Strided& strided) {
    if (native_is_neg) {
        strided.negated = native_is_neg(tensor + 1);
    } else {
        PyObject* answer = PyObject_CallFunctionObjArgs(is_neg, tensor, nullptr);
        strided.negated = answer == Py_True;
        if (!succeeded(answer)) return false;
    }
    dlpack::Tensor lent;
    if (exchange->dltensor_from_py_object_no_sync(tensor, &lent)) return false;
    strided.data = lent.data + lent.byte_offset;
    strided.device = lent.device_type == dlpack::cuda  ? lent.device_id
                     : lent.device_type == dlpack::cpu ? cpu_device
                                                       : no_device;
    strided.dtype = DType(lent.code | lent.bits << 8);
    strided.rank = lent.ndim;
    strided.size = lent.shape;
    strided.stride = lent.strides;
    return true;
}

bool bump_version(PyObject* tensor) {
    PyObject* tensors = PyTuple_Pack(1, tensor);
    bool done = tensors && succeeded(PyObject_CallFunctionObjArgs(increment_version, tensors, nullptr));
    Py_XDECREF(tensors);
    return done;
}

bool current_stream(int device, void** stream) { return !exchange->current_work_stream(dlpack::cuda, device, stream); }

bool parallel_for(int64 count, Worker* worker, void* context) {
    return !torch_parallel_for(0, count, 1, worker, context);
}

}  // namespace kb::host
