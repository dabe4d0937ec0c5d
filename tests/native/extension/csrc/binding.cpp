// The lightest of torch's headers that will do.
#include <torch/library.h>
#include <pybind11/pybind11.h>

#if !defined(TORCH_API_INCLUDE_EXTENSION_H) || !defined(NDEBUG) || !defined(__OPTIMIZE__)
#error these are the flags that setup.py would give
#endif

extern "C" int written_in_c(void);
const char* greeting();
float sum_of_doubles(uintptr_t address, int count);

TORCH_LIBRARY(legacy_by_hand, library) {
    library.def("successor(int n) -> int", [](int64_t n) { return n + 1; });
}

struct Counter {
    int count = FROM_FLAGS;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("written_in_c", written_in_c).def("greeting", greeting).def("sum_of_doubles", sum_of_doubles);
    pybind11::class_<Counter>(module, "Counter").def(pybind11::init()).def_readonly("count", &Counter::count);
}
