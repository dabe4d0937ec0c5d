// The kernel language's printf.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

#ifdef __CUDACC__

template <class... Values>
KB_INLINE void print(const char* format, Values... values) {
#ifdef __CUDA_ARCH__  // nvcc also reads an exported header for the host, where nothing has declared it
    ::printf(format, values...);
#endif
}

#else

// Under names of their own, so that they cannot clash with <stdio.h> where that is included too.
[[gnu::visibility("default")]] int print_formatted(const char* format, ...) noexcept __asm__("printf");
[[gnu::visibility("default")]] int flush_stream(void* stream) noexcept __asm__("fflush");

template <class... Values>
void print(const char* format, Values... values) {
    print_formatted(format, values...);
    flush_stream(nullptr);
}

#endif

}  // namespace kb
