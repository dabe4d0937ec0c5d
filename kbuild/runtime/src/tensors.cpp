// The tensor rules, and the tensors that host code allocates.
#include "runtime.h"

namespace kb::host {
namespace {

constexpr int64 narrow_limit = 0xFFFFFFFF;
constexpr int accesses = Use::reads | Use::writes;

PyObject *grad_fn_name, *zero_name;

const View& view_of(const TensorParameter& parameter, const void* arguments) {
    return argument<View>(arguments, parameter.offset);
}

// The first dimension of size 0, or `max_rank`.
int empty_dimension(const View& view) {
    for (int dimension = 0; dimension < view.rank; dimension++)
        if (!view.size[dimension]) return dimension;
    return max_rank;
}

bool is_empty(const View& view) { return empty_dimension(view) < max_rank; }

bool reject_tensor(const Call& call, const char* path, PyObject* tensor, DType dtype, int slice_rank = -1) {
    return complain("bad_tensor", "(szOii)", call.signature->parameters->name, path, tensor, int(dtype), slice_rank < 0);
}

// Whether a tensor may have a `grad_fn`. torch raises for some written views, such as those of `unbind`, whose base
// may have one.
bool may_have_history(PyObject* tensor) {
    PyObject* node = PyObject_GetAttr(tensor, grad_fn_name);
    if (!node) PyErr_Clear();
    return !succeeded(node) || node != Py_None;
}

bool fits_subscripts(const TensorParameter& parameter, const View& view, int count) {
    int rank = parameter.lanes ? view.rank - 1 : view.rank;
    for (int dimension = count; dimension < rank && !(parameter.use & Use::escapes); dimension++)
        if (view.size[dimension] != 1) return false;
    return true;
}

// The name of the rule that the view breaks, which the glue has words for; or null.
const char* broken_rule(const TensorParameter& parameter, const View& view) {
    for (int dimension = 0; dimension < view.rank; dimension++) {
        if (view.size[dimension] > narrow_limit && parameter.narrowed_sizes >> dimension & 1) return "size";
        if (view.stride[dimension] > narrow_limit && view.size[dimension] > 1 &&
            parameter.narrowed_strides >> dimension & 1)
            return "stride";
    }
    if (!(parameter.use & accesses)) return nullptr;
    if (parameter.use & Use::gradient && memcmp(view.size, (&view)[-1].size, sizeof view.size)) return "gradient";
    int most = 31 - __builtin_clz(parameter.subscripts | 1), item = item_size(parameter.dtype),
        empty = empty_dimension(view);
    if (empty < max_rank && (empty < most || !most || parameter.use & Use::escapes)) return nullptr;
    if (int last = view.rank - 1; parameter.lanes)
        if (last < 0 || view.size[last] != parameter.lanes || (parameter.lanes > 1 && view.stride[last] != item))
            return "vector";
    bool fits = !most || fits_subscripts(parameter, view, most);
    for (int count = 1; !fits && count < most && parameter.use & Use::any_rank; count++)
        fits = parameter.subscripts >> count & 1 && fits_subscripts(parameter, view, count);
    if (!fits) return "rank";
    if (parameter.use & Use::contiguous && !is_contiguous(view, item)) return "contiguous";
    return parameter.use & Use::writes && may_overlap(view.rank, view.size, view.stride) ? "overlap" : nullptr;
}

// A float64 gradient may be given as float32. The kernel then works on a copy, which `finish` writes back.
bool view_widened(Call& call, const TensorParameter& parameter, PyObject* tensor, View& view, Strided& strided) {
    bool is_narrow = parameter.use & Use::gradient && parameter.dtype == DType::float64 &&
                     make_view(tensor, DType::float32, view, strided);
    if (!is_narrow || call.batch) return reject_tensor(call, parameter.path, tensor, parameter.dtype, parameter.slice_rank);
    if (parameter.use == Use::gradient) return true;  // nothing accesses it
    if (!call.widened && !(call.widened = PyList_New(0))) return false;
    bool only_read = (parameter.use & accesses) == Use::reads;
    PyObject* copy = ask(glue.bridge, "widen", "(OOi)", call.widened, tensor, only_read);
    Strided wide;
    bool fits = copy && (make_view(copy, DType::float64, view, wide) ||
                         reject_tensor(call, parameter.path, copy, parameter.dtype));
    Py_XDECREF(copy);  // the list keeps it
    return fits;
}

}  // namespace

PyObject* finish(Call& call, PyObject* answer) {
    if (call.widened && answer && !succeeded(ask(glue.bridge, "write_back", "(O)", call.widened))) Py_CLEAR(answer);
    Py_XDECREF(call.widened);
    Py_XDECREF(call.allocated);
    return answer;
}

bool is_contiguous(const View& view, int item) {
    int64 expected = item;
    for (int dimension = view.rank - 1; dimension >= 0; dimension--) {
        if (view.size[dimension] != 1 && view.stride[dimension] != expected) return false;
        expected *= view.size[dimension];
    }
    return true;
}

bool make_view(PyObject* tensor, DType dtype, View& view, Strided& strided, int slice_rank) {
    if (!read_tensor(tensor, strided)) {
        PyErr_Clear();
        return false;
    }
    if (dtype == DType::none) dtype = strided.dtype;
    int leading = slice_rank < 0 ? 0 : max(strided.rank - slice_rank, 0), rank = strided.rank - leading;
    if (strided.dtype != dtype || strided.negated || rank > max_rank || strided.device == no_device) return false;
    int item = item_size(dtype), dimension = 0;
    for (; dimension < rank; dimension++) {
        view.size[dimension] = strided.size[leading + dimension];
        view.stride[dimension] = strided.stride[leading + dimension] * item;
    }
    for (; dimension < max_rank; dimension++) {
        view.size[dimension] = 1;
        view.stride[dimension] = 0;
    }
    view.data = strided.data;
    view.rank = rank;
    return (view.data && !(uint64(view.data) & (item - 1))) || !element_count(strided);
}

PyObject* tensor_in_slot(const Call& call, int slot) {
    int given = call.signature->tensor_count;
    if (slot > 0 && slot <= given && call.tensors[slot - 1]) return call.tensors[slot - 1];
    bool allocated = slot > given && call.allocated && slot - given <= PyList_Size(call.allocated);
    return allocated ? PyList_GetItem(call.allocated, slot - given - 1) : Py_None;
}

bool view_tensors(Call& call, char* arguments, bool quietly) {
    const TensorParameter* parameters = call.signature->tensors;
    for (int index = 0, first = -1; index < call.signature->tensor_count; index++) {
        const TensorParameter& parameter = parameters[index];
        PyObject* tensor = call.tensors[index];
        if (!tensor) continue;
        View& view = view_at(arguments, parameter.offset);
        Strided strided;
        if (!make_view(tensor, parameter.dtype, view, strided, parameter.slice_rank) &&
            (quietly || !view_widened(call, parameter, tensor, view, strided)))
            return false;
        if (parameter.slice_rank >= 0 && !join_batch(call, index, strided, quietly)) return false;
        view.slot = index + 1;
        call.requiring_grad |= uint64(strided.requires_grad) << view.slot % 64;
        if (first < 0) first = index, call.device = strided.device;
        if (strided.device == call.device) continue;
        if (parameter.use != Use::gradient)
            return !quietly && complain("mixed_devices", "(ssOsO)", call.signature->parameters->name, parameter.path,
                                        tensor, parameters[first].path, call.tensors[first]);
        view = {};  // a placeholder for a gradient that nothing accesses
    }
    return true;
}

bool has_work(const Signature& user, const void* arguments) {
    bool any = false, any_filled = false, any_written = false, any_written_filled = false;
    for (int index = 0; index < user.tensor_count; index++) {
        const TensorParameter& parameter = user.tensors[index];
        const View& view = view_of(parameter, arguments);
        if (parameter.use & Use::gradient && (!view.slot || parameter.use == Use::gradient)) continue;
        bool filled = view.slot && !is_empty(view), written = parameter.use & Use::writes;
        any = true;
        any_filled |= filled;
        any_written |= written;
        any_written_filled |= written && filled;
    }
    return any_written ? any_written_filled : any_filled || !any;
}

bool check_layouts(const Call& call, const Signature& user, const void* arguments) {
    for (int index = 0; index < user.tensor_count; index++) {
        const TensorParameter& parameter = user.tensors[index];
        const View& view = view_of(parameter, arguments);
        const char* rule = view.slot ? broken_rule(parameter, view) : nullptr;
        if (!rule) continue;
        const char* given_as =
            view.slot <= call.signature->tensor_count ? call.signature->tensors[view.slot - 1].path : nullptr;
        PyObject* primal = parameter.use & Use::gradient ? tensor_in_slot(call, (&view)[-1].slot) : Py_None;
        return complain("bad_layout", "(szsssOOii)", call.signature->parameters->name, given_as,
                        user.parameters->name, parameter.path, rule, tensor_in_slot(call, view.slot), primal,
                        parameter.lanes, parameter.subscripts);
    }
    return true;
}

bool mark_written(const Call& call, const Signature& user, const void* arguments) {
    for (int index = 0; index < user.tensor_count; index++) {
        const TensorParameter& parameter = user.tensors[index];
        int slot = view_of(parameter, arguments).slot;
        // Autograd cannot have seen a tensor that this call allocated.
        if (!(parameter.use & Use::writes) || slot <= 0 || slot > call.signature->tensor_count) continue;
        PyObject* tensor = call.tensors[slot - 1];
        bool has_version;
        if (!bump_version(tensor, has_version)) return false;
        if (!has_version && !inference_is_enabled())
            return complain("inference_write", "(ss)", call.signature->parameters->name,
                            call.signature->tensors[slot - 1].path);
        if (call.requiring_grad >> slot % 64 & 1 && may_have_history(tensor) && grad_is_enabled() &&
            !succeeded(ask(glue.bridge, "cut_history", "(ssO)", user.parameters->name, parameter.path, tensor)))
            return false;
    }
    return true;
}

// Allocation.

namespace {

// Up to here one thread fills faster than a call into torch returns.
constexpr int64 most_bytes_to_fill_here = 1 << 18;

// torch's allocators that skip its dispatcher, or None. The second serves only the current device.
PyObject *empty_on_cpu, *empty_on_cuda, *current_cuda_device, *dtypes;

PyObject* quick_allocator(int device) {
    // torch.jit.trace would take a tensor that it did not see allocated for a constant.
    if (may_be_traced() && is_jit_tracing()) return Py_None;
    if (device == cpu_device) return empty_on_cpu;
    if (empty_on_cuda == Py_None) return Py_None;
    PyObject* current = PyObject_CallNoArgs(current_cuda_device);
    bool is_current = current && PyLong_AsLong(current) == device;
    return succeeded(current) && is_current ? empty_on_cuda : Py_None;
}

PyObject* integers(const int64* values, int count) {
    return tuple_of(count, [=](int index) { return PyLong_FromLongLong(values[index]); });
}

void contiguous_strides(const Shape& shape, int item, int64* strides) {
    uint64 stride = item;  // wraps only for a shape that torch rejects
    for (int dimension = shape.rank - 1; dimension >= 0; dimension--) {
        strides[dimension] = int64(stride);
        if (shape.size[dimension]) stride *= shape.size[dimension];
    }
}

PyObject* allocate_quickly(PyObject* allocator, PyObject* sizes, PyObject* strides, DType dtype) {
    PyObject* code = PyLong_FromLong(int(dtype));
    PyObject* named = code ? PyDict_GetItem(dtypes, code) : nullptr;
    Py_XDECREF(code);
    return named ? PyObject_CallFunctionObjArgs(allocator, sizes, strides, named, nullptr) : nullptr;
}

View shape_only(DType dtype, const Shape& shape) {
    View view{nullptr, {}, {}, shape.rank, -1};
    for (int dimension = 0; dimension < max_rank; dimension++)
        view.size[dimension] = dimension < shape.rank ? shape.size[dimension] : 1;
    contiguous_strides(shape, item_size(dtype), view.stride);
    return view;
}

}  // namespace

bool connect_tensors() {
    PyObject* found = ask(glue.bridge, "allocators", "()");  // kept for good
    return found && PyArg_ParseTuple(found, "OOOO", &empty_on_cpu, &empty_on_cuda, &current_cuda_device, &dtypes) &&
           (grad_fn_name = PyUnicode_InternFromString("grad_fn")) && (zero_name = PyUnicode_InternFromString("zero_"));
}

Shape shape_of(const View& view) {
    Shape shape{view.rank, {}};
    memcpy(shape.size, view.size, sizeof view.size);
    return shape;
}

PyObject* new_tensor(const char* function, DType dtype, int device, int rank, const int64* sizes, const int64* strides) {
    PyObject *size_tuple = integers(sizes, rank), *stride_tuple = integers(strides, rank), *tensor = nullptr;
    if (size_tuple && stride_tuple) {
        PyObject* allocator = quick_allocator(device);
        if (allocator != Py_None) tensor = allocate_quickly(allocator, size_tuple, stride_tuple, dtype);
        if (!tensor && (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception))) {
            PyErr_Clear();  // the glue words a failure
            tensor = ask(glue.bridge, "allocate", "(sOOii)", function, size_tuple, stride_tuple, int(dtype), device);
        }
    }
    Py_XDECREF(size_tuple);
    Py_XDECREF(stride_tuple);
    return tensor;
}

PyObject* new_tensor(const char* function, DType dtype, int device, const Shape& shape) {
    int64 strides[max_rank + 1];
    contiguous_strides(shape, 1, strides);
    return new_tensor(function, dtype, device, shape.rank, shape.size, strides);
}

View adopt(Call& call, PyObject* tensor, DType dtype, int slice_rank) {
    View view{};
    Strided strided;
    call.failed = true;
    if (!tensor) return view;
    if (!make_view(tensor, dtype, view, strided, slice_rank)) reject_tensor(call, nullptr, tensor, dtype, slice_rank);
    else if (call.allocated || (call.allocated = PyList_New(0))) call.failed = PyList_Append(call.allocated, tensor);
    Py_DECREF(tensor);
    if (call.failed) return view;
    view.slot = call.signature->tensor_count + int(Py_SIZE(call.allocated));
    if (slice_rank >= 0) call.batch->leading(view.slot) = {strided, strided.rank - slice_rank};
    return view;
}

View allocate(Call& call, DType dtype, bool zeroed, const Shape& shape, bool is_shared) {
    if (call.dry_run) return shape_only(dtype, shape);
    View view = call.batch && !is_shared
                    ? adopt(call, new_batch_tensor(call, dtype, shape, ~Span(0), 0), dtype, shape.rank)
                    : adopt(call, new_tensor(call.signature->parameters->name, dtype, call.device, shape), dtype, -1);
    if (zeroed && !call.failed) zero_fill(call, view);
    return view;
}

View allocate_like(Call& call, DType dtype, bool zeroed, const View& model, bool is_shared) {
    return allocate(call, dtype, zeroed, model.slot ? shape_of(model) : Shape{1, {}}, is_shared);
}

void zero_fill(Call& call, const View& view) {
    if (call.dry_run || !view.data) return;
    PyObject* tensor = tensor_in_slot(call, view.slot);
    Strided whole;
    if ((call.failed = !read_tensor(tensor, whole))) return;
    int64 bytes = 0;
    for (int dimension = 0; dimension < whole.rank; dimension++)
        bytes = max<int64>(bytes, whole.size[dimension] * whole.stride[dimension] * item_size(whole.dtype));
    bytes = element_count(whole) ? max<int64>(bytes, item_size(whole.dtype)) : 0;
    if (call.device == cpu_device && (bytes <= most_bytes_to_fill_here || has_lost_its_pool())) memset(view.data, 0, bytes);
    else if (may_be_traced()) call.failed = !succeeded(ask(glue.bridge, "zero", "(O)", tensor));
    else call.failed = !succeeded(PyObject_CallMethodObjArgs(tensor, zero_name, nullptr));
}

}  // namespace kb::host
