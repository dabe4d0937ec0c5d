// A source that is written for torch's own stable ABI, and has no Python module.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

torch::stable::Tensor sevens(torch::stable::Tensor x) { return torch::stable::fill_(torch::stable::empty_like(x), 7); }

STABLE_TORCH_LIBRARY(on_stable_abi, library) { library.def("sevens(Tensor x) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(on_stable_abi, CPU, library) { library.impl("sevens", TORCH_BOX(&sevens)); }
