// What the runtime's files share. But for torch.cpp, they use nothing that needs the C++ library at run time:
// no exceptions, destructors or guarded statics. Rare work, such as wording errors, is left to the Python glue.
#pragma once

#ifndef KB_USES_LIBTORCH
// Python.h includes <math.h> and <stdlib.h>, whose C++ wrappers take longer to compile than all the rest.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#endif
#include <Python.h>
#include <kbuild/host.h>

#pragma GCC visibility push(hidden)

namespace kb::host {

// The glue: objects.cpp

extern PyTypeObject *tensor_type, *parameter_type;
// `format` makes a tuple, as in Py_BuildValue. Gives a new reference, or null with an exception set.
PyObject* ask_glue(const char* function, const char* format, ...);

// For the glue's functions that give None or raise.
inline bool succeeded(PyObject* answer) {
    Py_DecRef(answer);
    return answer != nullptr;
}

// Python's values: values.cpp

// Fills `arguments`, which must be zero, but for its Views. Stores a new reference to each tensor in `tensors`.
bool read_arguments(const Signature& signature, PyObject* const* values, char* arguments, PyObject** tensors);
PyObject* to_python(const Call& call, const Type& type, const char* value);
PyObject* field_names(const Type& record);

// Tensors: tensors.cpp. `user` is the kernel or function whose `arguments` they are.

bool connect_tensors();
// Fills the Views of the call's tensors as they are now, and finds the call's device.
bool view_tensors(Call& call, char* arguments);
bool has_work(const Signature& user, const void* arguments);
bool check_layouts(const Call& call, const Signature& user, const void* arguments);
bool check_no_gradients(const Call& call);
bool bump_versions(const Call& call, const Signature& user, const void* arguments);
PyObject* tensor_in_slot(const Call& call, int slot);  // borrowed; None for no tensor

// Launches: launch.cpp

bool choose_device(Call& call, const Kernel* kernel);  // if no tensor has

// The prelude of an ABI: stable.cpp or torch.cpp. Each function that fails sets a Python exception.

// A tensor's own fields, borrowed.
struct Strided {
    char* data;
    int device;  // `no_device` if it is neither the CPU nor CUDA
    DType dtype;
    bool negated;
    int rank;
    const int64_t *size, *stride;  // in elements
};

using Worker = void(int64_t first, int64_t last, void* context);

extern const char abi_name[];
bool connect_torch();
bool read_tensor(PyObject* tensor, Strided& strided);
bool bump_version(PyObject* tensor);
bool current_stream(int device, void** stream);
// Called without the GIL, so it fails without an exception.
bool parallel_for(int64 count, Worker* worker, void* context);

}  // namespace kb::host

#pragma GCC visibility pop
