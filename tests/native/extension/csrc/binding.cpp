#include <pybind11/pybind11.h>

extern "C" int written_in_c(void);
const char* greeting();
float sum_of_doubles(uintptr_t address, int count);

struct Counter {
    int count = FROM_FLAGS;
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("written_in_c", written_in_c).def("greeting", greeting).def("sum_of_doubles", sum_of_doubles);
    pybind11::class_<Counter>(module, "Counter").def(pybind11::init()).def_readonly("count", &Counter::count);
}
