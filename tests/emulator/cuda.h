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

inline void mov_b32(unsigned& to, unsigned short low, unsigned short high) { to = low | unsigned(high) << 16; }
inline void mov_b32(unsigned short& low, unsigned short& high, unsigned from) { low = from, high = from >> 16; }
#define __builtin_assume(condition)
inline void mov_b32(unsigned&) {}
inline void mov_b64(unsigned long long&) {}
inline void slct_b32_s32(unsigned& to, unsigned one, unsigned other, int sign) { to = sign >= 0 ? one : other; }
inline void slct_b64_s32(unsigned long long& to, unsigned long long one, unsigned long long other, int sign) { to = sign >= 0 ? one : other; }
inline void xor_b32(unsigned& to, unsigned other) { to ^= other; }

// The copy is made at once, so only the barrier after its wait is put to the test.
inline void cp_async_cg_shared_global(unsigned to, const void* from) {
    *reinterpret_cast<Words<4>*>(shared_at(to)) = *static_cast<const Words<4>*>(from);
}

inline Bits of_lane(Bits value, unsigned lane) { return warp_op(WarpOp::shuffle, ~0u, value, lane); }

inline void movmatrix_sync_aligned_m8n8_trans_b16(unsigned& to, unsigned from) {
    unsigned row = registers.lane / 4, column = registers.lane % 4 * 2;
    auto element = [=](unsigned j) { return unsigned(of_lane(from, (column + j) * 4 + row / 2)) >> row % 2 * 16 & 0xffff; };
    unsigned first = element(0);
    to = first | element(1) << 16;
}

inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
    unsigned* results[] = {&a, &b, &c, &d};
    for (int block = 0; block < 4; block++) {
        auto row = reinterpret_cast<Words<4>*>(shared_at(of_lane(address, 8 * block + registers.lane / 4)));
        *results[block] = Words<4>(*row).at[registers.lane % 4];
    }
}

inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned& a, unsigned& b, unsigned& c, unsigned& d, unsigned address) {
    ldmatrix_sync_aligned_m8n8_x4_shared_b16(a, b, c, d, address);
    unsigned* results[] = {&a, &b, &c, &d};
    for (unsigned* each : results) movmatrix_sync_aligned_m8n8_trans_b16(*each, *each);
}

template <bool is_half>
float number(Bits bits) { return is_half ? from_half(bits) : from_bits<float>((bits & 0xffff) << 16); }

template <bool is_half, float choose(float, float)>
void by_halves(unsigned& to, unsigned x, unsigned y) {
    auto chosen = [=](int shift) { return choose(number<is_half>(x >> shift), number<is_half>(y >> shift)); };
    auto narrow = [](float value) -> unsigned { return is_half ? to_half(value) : to_bfloat16(value); };
    to = narrow(chosen(0)) | narrow(chosen(16)) << 16;
}

constexpr auto max_f16x2 = by_halves<true, fmaxf>, max_bf16x2 = by_halves<false, fmaxf>;
constexpr auto min_f16x2 = by_halves<true, fminf>, min_bf16x2 = by_halves<false, fminf>;

template <bool is_half>
void mma_over_8(float& c0, float& c1, float& c2, float& c3, unsigned top, unsigned bottom, unsigned b) {
    auto number = ptx::number<is_half>;
    auto dot = [=](Bits one, Bits other) { return number(one) * number(other) + number(one >> 16) * number(other >> 16); };
    for (unsigned source = 0; source < 4; source++) {
        Bits rows = of_lane(top | Bits(bottom) << 32, registers.lane / 4 * 4 + source);
        Bits first = of_lane(b, registers.lane % 4 * 8 + source), second = of_lane(b, registers.lane % 4 * 8 + 4 + source);
        c0 += dot(rows, first), c1 += dot(rows, second), c2 += dot(rows >> 32, first), c3 += dot(rows >> 32, second);
    }
}

template <bool is_half>
void mma_over_16(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    mma_over_8<is_half>(c0, c1, c2, c3, a0, a1, b0);
    mma_over_8<is_half>(c0, c1, c2, c3, a2, a3, b1);
}

constexpr auto mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32 = mma_over_8<true>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma_over_16<true>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma_over_16<false>;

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
