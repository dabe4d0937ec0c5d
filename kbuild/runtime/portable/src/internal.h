// What the parts of the portable runtime share.
#pragma once

#define USE_CUDA  // which only declares torch's CUDA functions

#include <cxxabi.h>
#include <dlfcn.h>
#include <kbuild/python/module.h>
#include <kbuild/python/torch_casters.h>
#include <kbuild/torch/context.h>
#include <kbuild/torch/functions.h>
#include <kbuild/torch/library.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>

namespace kb::portable {

// A function of the torch that is running, or null if that torch lacks it.
void* find_in_torch(const char* name);

template <class Function>
Function* find_in_torch(const char* name) {
    return reinterpret_cast<Function*>(find_in_torch(name));
}

// Throws if a function of the stable ABI has failed. `doing` completes "cannot ...".
[[noreturn]] void fail_in_torch(const char* doing);

inline void require(AOTITorchError status, const char* doing) {
    if (status) fail_in_torch(doing);
}

// A member of bridge.py. The caller holds the GIL.
py::object bridge(const char* name);

[[noreturn]] void throw_as_its_kind(const Error& error);
void throw_as_libtorch(const Error& error);

// Throws the C++ exception that stands for one of Python's.
[[noreturn]] void fail_with_python(const py::error_already_set& error);

// Does something for which the stable ABI has no function. Any thread may call this.
template <class Work>
auto in_python(Work work) {
    py::gil_scoped_acquire gil;
    try {
        return work();
    } catch (const py::error_already_set& error) {
        fail_with_python(error);
    }
}

// Lets other threads run Python while this one waits for them, whether or not it holds the GIL.
class WithoutGil {
  public:
    WithoutGil();
    ~WithoutGil();

  private:
    PyThreadState* state_ = nullptr;
};

// Sets Python's exception from the C++ one that is being handled.
void raise_in_python();

void fill_contiguous_strides(c10::IntArrayRef sizes, int64_t* strides);

// Whether this thread is in a kernel that torch has chosen by device, which no dispatch mode can see into.
extern thread_local bool is_below_modes;

}  // namespace kb::portable
