// Bounds checks on CUDA. `faults` points to the file's `SiteText`s in pinned memory, or in a checked build to a `Fault`.
#pragma once

#include <kbuild/common/scalar.h>

extern "C" __device__ void __assertfail(const char* message, const char* file, unsigned line, const char* function, size_t char_size);

namespace kb {

struct Message {
    char text[320];
    int length = 0;

    KB_INLINE void add(const char* more) {
#pragma unroll 1
        for (; *more && length < int(sizeof text) - 24; more++) text[length++] = *more;
    }

    KB_INLINE void add(int64 number) {
        if (number < 0) text[length++] = '-';
        uint64 left = number < 0 ? 0 - uint64(number) : number, power = 1;
#pragma unroll 1
        while (left / 10 >= power) power *= 10;
#pragma unroll 1
        for (; power; power /= 10) {
            char digit = '0';
#pragma unroll 1
            for (; left >= power; left -= power) digit++;
            text[length++] = digit;
        }
    }
};

template <class = void>
[[noreturn]] KB_NOINLINE void fail_assertion(const void* faults, int site, int64 index, int64 size) {
    const SiteText& where = static_cast<const SiteText*>(faults)[site];
    Message message;
#pragma unroll 1
    for (int part = 0; part < 2; part++) {
        message.add(part ? where.fact : "index ");
        message.add(part ? size : index);
    }
    message.text[message.length] = 0;
    ::__assertfail(where.is_about_types ? where.fact : message.text, where.file, where.line, "kernel", 1);
    __builtin_unreachable();
}

template <class Index>
KB_INLINE void check_index(void* faults, int site, Index index, Index size) {
    if (!is_below(index, size)) fail_assertion(faults, site, index, size);
}

template <class = void> __device__ uint reported_sites[most_reported_sites];

template <class = void>
KB_NOINLINE void warn_once(const void* faults, int site, int64 index, int64 size) {
    uint* reported = &reported_sites<>[site % most_reported_sites];
    if (*static_cast<volatile uint*>(reported) || ::atomicExch(reported, 1u)) return;
    const SiteText& where = static_cast<const SiteText*>(faults)[site];
    if (where.is_about_types) ::printf("%s:%u: warning: %s; it reads as zero\n", where.file, where.line, where.fact);
    else ::printf("%s:%u: warning: index %lld%s%lld; the load gives zero, or the store is dropped\n", where.file, where.line, index, where.fact, size);
}

template <class Index>
KB_INLINE void tolerate_index(void* faults, int site, Index index, Index size) {
    if (!is_below(index, size)) warn_once(faults, site, index, size);
}

template <class = void>
[[noreturn]] KB_NOINLINE void record_and_exit(Fault* fault, int site, int64 index, int64 size) {
    if (::atomicCAS(&fault->kind, int(Fault::none), int(Fault::out_of_bounds)) == Fault::none) {
        fault->site = site;
        fault->index = index;
        fault->size = size;
        fault->block = {blockIdx.x, blockIdx.y, blockIdx.z};
        fault->thread = {threadIdx.x, threadIdx.y, threadIdx.z};
    }
    asm volatile("exit;");
    __builtin_unreachable();
}

template <class Index>
KB_INLINE void record_index(void* faults, int site, Index index, Index size) {
    if (!is_below(index, size)) record_and_exit(static_cast<Fault*>(faults), site, index, size);
}

}  // namespace kb
