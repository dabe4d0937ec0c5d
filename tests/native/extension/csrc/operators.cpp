// The lightest of torch's headers that can define an operator.
#include <torch/csrc/stable/library.h>

#if !defined(TORCH_API_INCLUDE_EXTENSION_H) || !defined(NDEBUG) || !defined(__OPTIMIZE__)
#error these are the flags that setup.py would give
#endif

static int64_t successor(int64_t n) { return n + 1; }

STABLE_TORCH_LIBRARY(legacy_by_hand, library) { library.def("successor(int n) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(legacy_by_hand, CompositeExplicitAutograd, library) {
    library.impl("successor", TORCH_BOX(&successor));
}
