// What the runtime's files share. But for torch.cpp, they use nothing that needs the C++ library at run time:
// no exceptions, destructors or guarded statics. Rare work, such as wording errors, is left to the Python glue.
#pragma once

#ifndef KB_USES_LIBTORCH
// Python.h includes <math.h> and <stdlib.h>, whose C++ wrappers take longer to compile than all the rest.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#endif
#include <Python.h>
#include <kbuild/common/host.h>
#include <kbuild/common/scalar.h>

#pragma GCC visibility push(hidden)

namespace kb::host {

// Guards what threads share, in short sections that run no Python. Where there is a GIL, that does the job.
struct Mutex {
#ifdef Py_GIL_DISABLED
    PyMutex mutex;
    void lock() { PyMutex_Lock(&mutex); }
    void unlock() { PyMutex_Unlock(&mutex); }
#else
    void lock() {}
    void unlock() {}
#endif
};

// The glue: objects.cpp

struct Glue {
    PyObject *bridge, *driver, *faults, *errors;  // its modules
};

extern Glue glue;
extern PyTypeObject *tensor_type, *parameter_type;
// `format` makes a tuple, as in Py_BuildValue. Returns a new reference, or null with an exception set.
PyObject* ask(PyObject* module, const char* function, const char* format, ...);

// For functions that give None or raise.
inline bool succeeded(PyObject* answer) {
    Py_DecRef(answer);
    return answer != nullptr;
}

// False, with an exception set, unless that function of `errors` lets the call go on.
template <typename... Values>
bool complain(const char* problem, const char* format, Values... values) {
    return succeeded(ask(glue.errors, problem, format, values...));
}

inline View& view_at(char* arguments, int offset) { return *reinterpret_cast<View*>(arguments + offset); }

// A tensor's own fields, borrowed.
struct Strided {
    char* data;  // null if it has no memory
    int device;  // `no_device` if it is neither the CPU nor CUDA
    DType dtype;
    bool negated, requires_grad;
    int rank;
    const int64_t *size, *stride;  // in elements
};

// Plain functions: batches.cpp. Leading dimensions are counted from the last, as they broadcast.

constexpr int max_batch_rank = 63;
using Span = uint64;  // bit d: a tensor has all of the batch's dimension d

struct Leading {
    Strided whole;
    int rank;

    int64 size_at(int dimension) const { return dimension < rank ? whole.size[rank - 1 - dimension] : 1; }
    int64 stride_at(int dimension) const { return size_at(dimension) > 1 ? whole.stride[rank - 1 - dimension] : 0; }
};

// The positions of one call. After it comes a Leading for each slot.
struct Batch {
    int rank, ordered;
    int64 positions;
    int64 size[max_batch_rank];
    uint8 order[max_batch_rank];  // the `ordered` dimensions whose size is not 1, as they lie in memory

    static size_t size_for(const Signature& user) {
        // A call allocates at most an output and a gradient for each of its kernel's tensors before it launches.
        int slots = user.tensor_count + 2 * user.kernel_tensor_count;
        return user.leading_dimensions ? sizeof(Batch) + slots * sizeof(Leading) : 0;
    }
    Leading& leading(int slot) const { return reinterpret_cast<Leading*>(const_cast<Batch*>(this + 1))[slot - 1]; }
};

// The tensors that several positions write.
struct Shared {
    uint64 tensors;  // by their index modulo 64
    bool is_unforeseen;  // one of them is not `uniform`, so the optimiser took each position to have its own
};

// Broadcasts the call's tensor of that index with those before it. Failing `quietly` leaves no exception.
bool join_batch(Call& call, int index, const Strided& strided, bool quietly);
bool arrange_batch(Call& call);  // once all have joined
Span span_of(const Batch& batch, const Leading& leading);
int64 positions_in(const Batch& batch, Span span);
// Any replicas are a further dimension, before all the others.
PyObject* new_batch_tensor(const Call& call, DType dtype, const Shape& slice, Span span, int64 replicas);
bool find_shared(const Call& call, const Signature& kernel, const void* arguments, Shared& shared);

inline const Positions& positions_in(const Signature& kernel, const void* arguments) {
    return argument<Positions>(arguments, kernel.parameters->fields[kernel.parameters->count - 1].offset);
}

// Objects: objects.cpp

// A tuple of what `make` gives for each index, which is a new reference; null if any of them is.
template <typename Make>
PyObject* tuple_of(Py_ssize_t count, Make make) {
    PyObject* tuple = PyTuple_New(count);
    for (int index = 0; tuple && index < count; index++) {
        if (PyObject* member = make(index)) PyTuple_SetItem(tuple, index, member);
        else Py_CLEAR(tuple);
    }
    return tuple;
}

// Vectorcall joined the limited API in 3.12, with the values that it already had in 3.10 and 3.11.
using Vectorcall = PyObject*(PyObject* self, PyObject* const* values, size_t positional, PyObject* keywords);

// A kernel or a host function. Like the library, it lasts as long as the process.
struct Callable {
    PyObject_HEAD
    Vectorcall* call;
    PyObject *attributes, *weak_references;
    PyObject* parameter_names;
    const Kernel* kernel;
    const Function* function;
};

extern PyTypeObject* callable_type;

inline const Callable* as_callable(PyObject* object) {
    return Py_TYPE(object) == callable_type ? reinterpret_cast<Callable*>(object) : nullptr;
}

// For what only the glue calls.
inline PyObject* misused(const char* function) {
    return PyErr_Format(PyExc_SystemError, "bad arguments for %s", function);
}

template <typename Target>
void* slot(Target* target) {
    return (void*)target;
}

PyTypeObject* make_type(const char* name, int size, int item_size, unsigned flags, PyType_Slot* slots);

// A call's tensors and its struct of arguments, in `size_for` bytes of its caller's stack.
struct Frame {
    Call call;
    char* arguments;

    static size_t zeroed_size(const Signature& signature) {
        return signature.tensor_count * sizeof(PyObject*) + signature.parameters->size;
    }
    static size_t size_for(const Signature& signature) { return Batch::size_for(signature) + zeroed_size(signature); }
    Frame(const Signature& signature, void* memory) : call{&signature, nullptr, nullptr, no_device} {
        void* rest = static_cast<char*>(memory) + Batch::size_for(signature);
        call.tensors = static_cast<PyObject**>(memset(rest, 0, zeroed_size(signature)));
        arguments = reinterpret_cast<char*>(call.tensors + signature.tensor_count);
        if (signature.leading_dimensions) (call.batch = static_cast<Batch*>(memory))->rank = 0;
    }
    View& view(int index) { return view_at(arguments, call.signature->tensors[index].offset); }
    // Takes over once the tensors have been viewed.
    PyObject* run(const Function& function);
    PyObject* close(PyObject* answer);  // releases the tensors, and passes the answer on
};

// Operators: operators.cpp and records.cpp

extern PyMethodDef operator_functions[];
bool connect_operators();
bool grad_is_enabled();
bool inference_is_enabled();
bool is_jit_tracing();
bool must_be_deterministic();  // as torch.use_deterministic_algorithms says
bool connect_records();
PyObject* make_record(const Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments);

// Python's values: values.cpp

enum class Caller {
    raw,  // of a kernel or a [TorchEntryPoint]
    dispatcher,  // of an operator, once torch has dealt with subclasses
    eager,  // of an operator: anything but a plain tensor fails with no exception
};

inline bool is_plain(PyObject* tensor) { return Py_TYPE(tensor) == tensor_type || Py_TYPE(tensor) == parameter_type; }

// Fills `arguments`, which must be zero, but for its Views. Stores a new reference to each tensor in `tensors`.
bool read_arguments(Caller caller, const Signature& signature, PyObject* const* values, char* arguments,
                    PyObject** tensors);
PyObject* to_python(const Call& call, const Type& type, const char* value);
PyObject* field_names(const Type& record);

inline Field member_of(const Type& type, int index) {
    if (type.form != Type::sequence) return type.fields[index];
    return {nullptr, type.fields->type, index * type.fields->type->size};
}

// Tensors: tensors.cpp. `user` is the kernel or function whose `arguments` they are.

inline int item_size(DType dtype) { return int(dtype) >> 11; }

template <typename ViewOrStrided>
int64 element_count(const ViewOrStrided& tensor) {
    int64 count = 1;
    for (int dimension = 0; dimension < tensor.rank; dimension++) count *= tensor.size[dimension];
    return count;
}

bool is_contiguous(const View& view, int item);
// False if no kernel could take the tensor as one of that dtype; `none` is its own. It leaves no exception.
// The view is of the last `slice_rank` dimensions, or of all if that is negative.
bool make_view(PyObject* tensor, DType dtype, View& view, Strided& strided, int slice_rank = -1);

// Whether two elements may share memory. They cannot if each stride steps over all that the smaller strides reach.
template <typename Integer>
bool may_overlap(int rank, const Integer* size, const Integer* stride) {
    for (int outer = 0; outer < rank; outer++) {
        int64 reach = 0;
        for (int inner = 0; inner < rank; inner++)
            if (inner != outer && stride[inner] <= stride[outer]) reach += (size[inner] - 1) * stride[inner];
        if (size[outer] > 1 && stride[outer] <= reach) return true;
    }
    return false;
}

// Fills the Views of the call's tensors as they are now, and the call's `device` and `requiring_grad`.
// Failing `quietly` leaves no exception.
bool view_tensors(Call& call, char* arguments, bool quietly = false);
// Releases what the call has allocated, and passes its answer on.
PyObject* finish(Call& call, PyObject* answer);
bool has_work(const Signature& user, const void* arguments);
bool check_layouts(const Call& call, const Signature& user, const void* arguments);
// Tells autograd of the tensors that `user` may write.
bool mark_written(const Call& call, const Signature& user, const void* arguments);
PyObject* tensor_in_slot(const Call& call, int slot);  // borrowed; None for no tensor
bool connect_tensors();
// An ordinary tensor, uninitialised. `function` is for messages.
PyObject* new_tensor(const char* function, DType dtype, int device, int rank, const int64* sizes, const int64* strides);
PyObject* new_tensor(const char* function, DType dtype, int device, const Shape& shape);  // contiguous
// Takes over a new tensor, which may be null, for the rest of the call.
View adopt(Call& call, PyObject* tensor, DType dtype, int slice_rank);
Shape shape_of(const View& view);

// Launches: launch.cpp

extern PyObject* cpu_lender;  // if not null, it builds the CPU's code in another library, and gives that one's Exports

inline Dim3 narrowed(Extent extent) { return {uint(extent.x), uint(extent.y), uint(extent.z)}; }
bool choose_device(Call& call, const Kernel* kernel);  // if no tensor has
bool send(Bundle* bundle);  // launches what it holds, if anything

// Threads: threads.cpp

using Worker = void(int64_t first, int64_t last, void* context);

bool connect_threads();
// False only if no tracer, dispatch mode or torch.func transform is at work. It costs a few instructions.
bool may_be_traced();
PyObject* note_fork(PyObject* module, PyObject* thread);
bool has_lost_its_pool();  // in a fork, so that torch's own parallel operators may hang
// Runs `count` shares on torch's threads, without the GIL. It may first lower the count.
bool share_out(int64& count, Worker* worker, void* context);

// The prelude of an ABI: stable.cpp or torch.cpp. Each function that fails sets a Python exception.

extern const char abi_name[];
bool connect_torch();
bool read_tensor(PyObject* tensor, Strided& strided);
bool bump_version(PyObject* tensor, bool& has_version);  // an inference tensor has none
bool current_stream(int device, void** stream);
// Called without the GIL, so it fails without an exception.
bool parallel_for(int64 count, Worker* worker, void* context);

}  // namespace kb::host

#pragma GCC visibility pop
