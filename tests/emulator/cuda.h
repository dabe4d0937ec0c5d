// CUDA's built-in names, for g++. nvcc.py deals with `__shared__`, `__global__` and inline PTX.
#pragma once

#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // the C++ wrappers take longer to compile than most kernels
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "machine.h"

#define __CUDACC__
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (::emulator::registers.thread_index)
#define blockIdx (::emulator::registers.block_index)
#define blockDim (::emulator::registers.block_size)
#define gridDim (::emulator::registers.grid_size)

// g++ reports every access to the emulator, except in these functions, which report their own.
#define UNWATCHED inline __attribute__((no_sanitize("thread")))

namespace emulator {

template <class T>
UNWATCHED Bits to_bits(T value) {
    Bits bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T>
UNWATCHED T from_bits(Bits bits) {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T, class Change>
UNWATCHED T atomically(T* address, Change change) {
    check_access(Access::atomic, address, sizeof(T), sizeof(T));
    T old = *address;
    *address = change(old);
    return old;
}

// One instruction moves it, so its address must be a multiple of its size.
template <int count>
struct alignas(4 * count) Words {
    unsigned at[count];

    Words() = default;
    UNWATCHED Words(const Words& other) { *this = other; }
    UNWATCHED void operator=(const Words& other) {
        check_access(Access::read, &other, sizeof at, sizeof at);
        check_access(Access::write, this, sizeof at, sizeof at);
        memcpy(at, other.at, sizeof at);
    }
};

template <class T, class Float>
T saturated(Float x) {
    constexpr bool is_signed = T(-1) < 0;
    constexpr T highest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed)), lowest = ~highest;
    return x != x ? 0 : x <= Float(lowest) ? lowest : x >= Float(highest / 2 + 1) * 2 ? highest : T(x);
}

template <class T, class Combine>
T reduce(unsigned mask, T value, Combine combine) {
    unsigned here = warp_op(WarpOp::ballot, mask, true);
    T total = T(warp_op(WarpOp::shuffle, mask, value, __builtin_ctz(here)));
    while (here &= here - 1) total = combine(total, T(warp_op(WarpOp::shuffle, mask, value, __builtin_ctz(here))));
    return total;
}

// Each is named after an instruction and its special registers, and takes the outputs and then the inputs.
namespace ptx {

inline void exit() {}  // only checked builds use it
inline void mov_u32_laneid(unsigned& to) { to = registers.lane; }
inline void mov_u32_dynamic_smem_size(unsigned& to) { to = registers.dynamic_shared_bytes; }
inline void cvt_rn_f16_f32(unsigned short& to, float from) { to = to_half(from); }
inline void cvt_rn_f16_f64(unsigned short& to, double from) { to = to_half(from); }
inline void cvt_rn_bf16_f32(unsigned short& to, float from) { to = to_bfloat16(from); }
inline void cvt_rn_satfinite_e4m3x2_f32(unsigned short& to, float from) { to = to_e4m3(from) * 0x101; }
inline void cvt_f32_f16(float& to, unsigned short from) { to = from_half(from); }
inline void rcp_approx_ftz_f32(float& to, float from) { to = 1 / from; }
inline void mov_b32(float& to, unsigned short upper) { to = from_bits<float>(Bits(upper) << 16); }
inline void prefetch_global_L2(const void*) {}
inline void cp_async_wait_all() {}
inline void cp_async_ca_shared_global(unsigned, Bits from) { check_prefetch(from, 4); }

inline void atom_add_noftz_f16(unsigned short& old, void* address, unsigned short term) {
    auto add = [=](unsigned short sum) { return to_half(double(from_half(sum)) + from_half(term)); };
    old = atomically(static_cast<unsigned short*>(address), add);
}

inline void atom_add_noftz_bf16(unsigned short& old, void* address, unsigned short term) {
    auto widened = [](Bits bits) { return from_bits<float>(bits << 16); };
    auto add = [=](unsigned short sum) { return to_bfloat16(widened(sum) + widened(term)); };
    old = atomically(static_cast<unsigned short*>(address), add);
}

}  // namespace ptx

template <class... Parameters>
struct Signature {
    static constexpr unsigned long sizes[] = {sizeof(Parameters)..., 0};

    template <int... index>
    UNWATCHED static void call(void (*function)(), void** parameters) {
        reinterpret_cast<void (*)(Parameters...)>(function)(*static_cast<Parameters*>(parameters[index])...);
    }
};

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];  // the linker defines them

template <class... Parameters>
Kernel describe(const char* symbol, int most_threads, void (*function)(Parameters...)) {
    using Own = Signature<Parameters...>;
    auto untyped = reinterpret_cast<void (*)()>(function);
    auto call = Own::template call<__integer_pack(int(sizeof...(Parameters)))...>;
    return {symbol, most_threads, untyped, call, Own::sizes, __ehdr_start, _end};
}

}  // namespace emulator

// Memory.

using uint2 = emulator::Words<2>;
using uint4 = emulator::Words<4>;
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

template <class T>
UNWATCHED T __ldg(const T* address) {
    emulator::check_access(emulator::Access::read_only, address, sizeof(T), sizeof(T));
    T value;
    memcpy(&value, address, sizeof value);
    return value;
}

inline unsigned long __cvta_generic_to_shared(const void* address) { return (unsigned long)address; }
inline void __threadfence() { emulator::fence(); }
inline void __threadfence_block() { emulator::fence(); }

#define ATOMIC(name, result) \
    template <class T> \
    T name(T* address, T value) { return emulator::atomically(address, [=](T old) { return result; }); }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicExch, value)
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicMax, value > old ? value : old)
#undef ATOMIC

template <class T>
T atomicCAS(T* address, T expected, T desired) {
    return emulator::atomically(address, [=](T old) { return old == expected ? desired : old; });
}

#if __CUDA_ARCH__ >= 900
inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
#endif

// Blocks and warps.

inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { warp_op(emulator::WarpOp::sync, mask); }
inline unsigned __activemask() { return warp_op(emulator::WarpOp::active_mask, ~0u); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return warp_op(emulator::WarpOp::ballot, mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return warp_op(emulator::WarpOp::all, mask, vote); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
    return emulator::from_bits<T>(warp_op(emulator::WarpOp::shuffle, mask, emulator::to_bits(value), lane % 32));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flipped) {
    return __shfl_sync(mask, value, emulator::registers.lane ^ flipped);
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
    return warp_op(emulator::WarpOp::match_any, mask, emulator::to_bits(value));
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
    *all_match = warp_op(emulator::WarpOp::match_all, mask, emulator::to_bits(value));
    return *all_match ? mask : 0;
}

#if __CUDA_ARCH__ >= 800
#define REDUCTION(name, result) \
    template <class T> \
    T name(unsigned mask, T value) { return emulator::reduce(mask, value, [](T a, T b) { return result; }); }
REDUCTION(__reduce_add_sync, T(unsigned(a) + unsigned(b)))
REDUCTION(__reduce_min_sync, b < a ? b : a)
REDUCTION(__reduce_max_sync, b > a ? b : a)
REDUCTION(__reduce_and_sync, a & b)
REDUCTION(__reduce_or_sync, a | b)
REDUCTION(__reduce_xor_sync, a ^ b)
#undef REDUCTION
#endif

// Arithmetic.

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }

inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; bit++) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}

inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }

#define __powf powf
#define __float2int_rz emulator::saturated<int, float>
#define __float2uint_rz emulator::saturated<unsigned, float>
#define __float2ll_rz emulator::saturated<long long, float>
#define __float2ull_rz emulator::saturated<unsigned long long, float>
#define __double2int_rz emulator::saturated<int, double>
#define __double2uint_rz emulator::saturated<unsigned, double>
#define __double2ll_rz emulator::saturated<long long, double>
#define __double2ull_rz emulator::saturated<unsigned long long, double>

#undef UNWATCHED
