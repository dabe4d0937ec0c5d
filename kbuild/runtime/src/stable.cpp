// The stable ABI's prelude: torch through DLPack's C exchange table, linked to nothing.
#include "runtime.h"

#include "dlpack.h"

namespace kb::host {

const char abi_name[] = "stable";

static const dlpack::ExchangeApi* exchange;
static int32_t (*torch_parallel_for)(int64_t first, int64_t last, int64_t grain, Worker* worker, void* context);
static PyObject *increment_version, *hidden_fields;

// libtorch's functions for what DLPack leaves out. They are null unless the glue found that they can be called so.
static struct {
    bool (*is_neg)(const void* tensor);
    bool (*requires_grad)(const void* implementation);
    int32_t (*storage_offset)(const void* tensor, int64_t* offset);
    const void* const* (*version_counter)(const void* tensor);  // which is null for an inference tensor
    void (*bump_version)(const void* tensor);  // throws if that is null
} native;

bool connect_torch() {
    PyObject *found = ask(glue.bridge, "stable_entry_points", "()"), *capsule;
    // `found` is kept for good, and with it all that it holds.
    if (!found || !PyArg_ParseTuple(found, "OKOO(KKKKK)", &capsule, &torch_parallel_for, &increment_version,
                                    &hidden_fields, &native.is_neg, &native.requires_grad, &native.storage_offset,
                                    &native.version_counter, &native.bump_version))
        return false;
    exchange = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!exchange) return false;
    while (exchange && exchange->major != dlpack::major_version) exchange = exchange->prev_api;
    if (exchange && exchange->dltensor_from_py_object_no_sync) return true;
    PyErr_SetString(PyExc_ImportError, "this module was built for DLPack 1, which this torch does not offer");
    return false;
}

static bool read_hidden_fields(PyObject* tensor, Strided& strided, int64_t& offset) {
    if (native.is_neg) {
        auto handle = reinterpret_cast<const void* const*>(tensor + 1);  // an at::Tensor: one pointer
        strided.negated = native.is_neg(handle);
        strided.requires_grad = native.requires_grad(*handle);
        native.storage_offset(handle, &offset);
        return true;
    }
    int negated = 0, requires_grad = 0;
    PyObject* fields = PyObject_CallFunctionObjArgs(hidden_fields, tensor, nullptr);
    bool parsed = fields && PyArg_ParseTuple(fields, "ppL", &negated, &requires_grad, &offset);
    strided.negated = negated;
    strided.requires_grad = requires_grad;
    return succeeded(fields) && parsed;
}

bool read_tensor(PyObject* tensor, Strided& strided) {
    dlpack::Tensor lent;
    int64_t offset = 0;
    if (exchange->dltensor_from_py_object_no_sync(tensor, &lent) || !read_hidden_fields(tensor, strided, offset))
        return false;
    // A tensor with no memory lends its bare offset as an address.
    uint64 address = uint64(lent.data) + lent.byte_offset;
    strided.data = address == uint64(offset) * (lent.bits / 8) ? nullptr : reinterpret_cast<char*>(address);
    strided.device = lent.device_type == dlpack::cuda  ? lent.device_id
                     : lent.device_type == dlpack::cpu ? cpu_device
                                                       : no_device;
    strided.dtype = DType(lent.code | lent.bits << 8);
    strided.rank = lent.ndim;
    strided.size = lent.shape;
    strided.stride = lent.strides;
    return true;
}

bool bump_version(PyObject* tensor, bool& has_version) {
    if (native.bump_version) {
        const void* handle = tensor + 1;
        if ((has_version = *native.version_counter(handle))) native.bump_version(handle);
        return true;
    }
    PyObject* bumped = PyObject_CallFunctionObjArgs(increment_version, tensor, nullptr);
    has_version = bumped == Py_True;
    return succeeded(bumped);
}

bool current_stream(int device, void** stream) { return !exchange->current_work_stream(dlpack::cuda, device, stream); }

bool parallel_for(int64 count, Worker* worker, void* context) {
    return !torch_parallel_for(0, count, 1, worker, context);
}

}  // namespace kb::host
