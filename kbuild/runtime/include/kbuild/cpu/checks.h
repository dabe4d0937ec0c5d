// Bounds checks on the CPU. The caller of the kernel raises the first fault, or warns of it.
#pragma once

#include "blocks.h"

namespace kb {

// Under names of their own, so that they cannot clash with <setjmp.h> where that is included too.
[[gnu::visibility("default"), gnu::returns_twice]] int set_jump(void* place) noexcept __asm__("_setjmp");
[[gnu::visibility("default"), noreturn]] void long_jump(void* place, int value) noexcept __asm__("_longjmp");

namespace {

[[maybe_unused]] bool reported_sites[most_reported_sites];

[[gnu::cold]] KB_NOINLINE inline bool report(Fault* fault, Fault::Kind kind, int site, int64 index, int64 size, Dim3 block, Dim3 thread) {
    if (!claim(fault, kind)) return false;
    fault->site = site;
    fault->index = index;
    fault->size = size;
    fault->block = block;
    fault->thread = thread;
    return true;
}

template <class Index>
KB_INLINE void report_index(const Thread& thread, int site, Index index, Index size) {
    report(thread.fault, Fault::out_of_bounds, site, index, size, thread.block_index, thread.index);
}

// A failure leaves `until_fault`.
template <class Index>
KB_INLINE void check_index(const Thread& thread, int site, Index index, Index size) {
    if (__builtin_expect(is_below(index, size), true)) return;
    report_index(thread, site, index, size);
    long_jump(thread.escape, 1);
}

// A launch has room for one fault, so a site that has been reported makes way for others.
template <class Index>
KB_INLINE void tolerate_index(const Thread& thread, int site, Index index, Index size) {
    if (__builtin_expect(is_below(index, size), true)) return;
    bool& reported = reported_sites[site % most_reported_sites];
    if (__atomic_load_n(&reported, __ATOMIC_RELAXED)) return;
    if (report(thread.fault, Fault::out_of_bounds, site, index, size, thread.block_index, thread.index))
        __atomic_store_n(&reported, true, __ATOMIC_RELAXED);
}

// The body is in a function of its own, since no variable of one that sets a jump stays in a register.
template <class Body>
KB_NOINLINE void run_apart(Thread thread, Body body) { body(thread); }

template <class Body>
KB_NOINLINE void until_fault(Thread thread, const Body& body) {
    alignas(16) char escape[512];  // more than any jmp_buf
    thread.escape = escape;
    if (!set_jump(escape)) run_apart(thread, body);
}

} }  // namespace kb
