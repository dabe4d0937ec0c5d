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
#include <kbuild/torch/logging.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <iostream>
#include <mutex>

namespace kb::portable {

// A function of the torch that is running, or null if that torch lacks it.
void* find_in_torch(const char* name);

template <class Function>
Function* find_in_torch(const char* name) {
    return reinterpret_cast<Function*>(find_in_torch(name));
}

// Before 2.13, torch prints the reason for a failure and does not hand it over. While one of these lives, the reason
// is kept for `fail_in_torch` and is not printed.
struct Listening {
    Listening() { count++; }
    ~Listening() { count--; }
    static inline thread_local int count = 0;
    static inline bool is_needed = false;
};

// Calls a function of the stable ABI, and tells whether it succeeded.
template <class Function, class... Values>
C10_ALWAYS_INLINE bool attempt(Function* function, Values... values) {
    if (!Listening::is_needed) return function(values...) == AOTI_TORCH_SUCCESS;
    Listening listening;
    return function(values...) == AOTI_TORCH_SUCCESS;
}

// Throws the reason for this thread's last failed attempt.
[[noreturn]] void fail_in_torch();

template <class Function, class... Values>
C10_ALWAYS_INLINE void require(Function* function, Values... values) {
    if (!attempt(function, values...)) fail_in_torch();
}

// The same for a function that has no reason to fail. Most calls are of these, and listening would double their cost.
template <class Function, class... Values>
C10_ALWAYS_INLINE void expect(Function* function, Values... values) {
    if (function(values...) != AOTI_TORCH_SUCCESS) fail_in_torch();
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
    bool has_released() const { return state_; }

  private:
    PyThreadState* state_ = nullptr;
};

// Sets Python's exception from the C++ one that is being handled.
void raise_in_python();

// Whether a dispatch mode, a transform or a tracer may be at work in this thread.
bool is_traced();

void fill_contiguous_strides(c10::IntArrayRef sizes, int64_t* strides);

}  // namespace kb::portable
