// Relaxed atomics on every numeric type, in global or groupshared memory. Each returns the old value.
#pragma once

#include <kbuild/common/combiners.h>

namespace kb {

#ifdef __CUDACC__

template <class T>
KB_INLINE T exchange_bits_if(T* address, T expected, T desired) {
    return ::atomicCAS(address, expected, desired);
}

template <class T> KB_INLINE T peek(T* address) { return *static_cast<volatile T*>(address); }

// The hardware has none for a byte, so this one works on the word around it.
KB_INLINE uint8 exchange_bits_if(uint8* address, uint8 expected, uint8 desired) {
    uint offset = uint(reinterpret_cast<uint64>(address) & 3), shift = 8 * offset;
    uint* word = reinterpret_cast<uint*>(address - offset);
    uint others = peek(word) & ~(0xffu << shift);
    while (true) {
        uint assumed = others | uint(expected) << shift;
        uint found = ::atomicCAS(word, assumed, others | uint(desired) << shift);
        if (found == assumed || uint8(found >> shift) != expected) return uint8(found >> shift);
        others = found & ~(0xffu << shift);
    }
}

#else

template <class T>
KB_INLINE T exchange_bits_if(T* address, T expected, T desired) {
    __atomic_compare_exchange_n(address, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

template <class T> KB_INLINE T peek(T* address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }

#endif

template <class T>
KB_INLINE T compare_exchange(T* address, T expected, T desired) {
    using B = Bits<T>;
    return bit_cast<T>(exchange_bits_if(reinterpret_cast<B*>(address), bit_cast<B>(expected), bit_cast<B>(desired)));
}

template <class Combiner, class T>
KB_INLINE T atomic_by_retrying(T* address, T value) {
    using B = Bits<T>;
    B* bits = reinterpret_cast<B*>(address);
    for (B assumed = peek(bits);;) {
        B found = exchange_bits_if(bits, assumed, bit_cast<B>(combine<Combiner>(bit_cast<T>(assumed), value)));
        if (found == assumed) return bit_cast<T>(found);
        assumed = found;
    }
}

template <class Combiner, class T>
KB_INLINE T atomic(T* address, T value) {
    [[maybe_unused]] Bits<T>* bits = reinterpret_cast<Bits<T>*>(address);
    [[maybe_unused]] Bits<T> operand = bit_cast<Bits<T>>(value);
    constexpr bool adds = is_same<Combiner, Add>;
#ifdef __CUDACC__
    if constexpr (adds && is_same<T, half>) {
        asm volatile("atom.add.noftz.f16 %0, [%1], %2;" : "=h"(value.bits) : "l"(address), "h"(operand) : "memory");
        return value;
#if __CUDA_ARCH__ >= 900
    } else if constexpr (adds && is_same<T, bfloat16>) {
        asm volatile("atom.add.noftz.bf16 %0, [%1], %2;" : "=h"(value.bits) : "l"(address), "h"(operand) : "memory");
        return value;
#endif
    }
    else if constexpr (sizeof(T) < 4) return atomic_by_retrying<Combiner>(address, value);
    else if constexpr (adds && is_float<T>) return ::atomicAdd(address, value);
    else if constexpr (adds) return T(::atomicAdd(bits, operand));
    else if constexpr (is_same<Combiner, Exchange>) return bit_cast<T>(::atomicExch(bits, operand));
    else if constexpr (is_same<Combiner, And>) return bit_cast<T>(::atomicAnd(bits, operand));
    else if constexpr (is_same<Combiner, Or>) return bit_cast<T>(::atomicOr(bits, operand));
    else if constexpr (is_same<Combiner, Xor>) return bit_cast<T>(::atomicXor(bits, operand));
    else if constexpr (is_same<Combiner, Min> && !is_float<T>) return ::atomicMin(address, value);
    else if constexpr (is_same<Combiner, Max> && !is_float<T>) return ::atomicMax(address, value);
#else
    constexpr int order = __ATOMIC_RELAXED;
    if constexpr (adds && !is_float<T>) return T(__atomic_fetch_add(bits, operand, order));
    else if constexpr (is_same<Combiner, Exchange>) return bit_cast<T>(__atomic_exchange_n(bits, operand, order));
    else if constexpr (is_same<Combiner, And>) return bit_cast<T>(__atomic_fetch_and(bits, operand, order));
    else if constexpr (is_same<Combiner, Or>) return bit_cast<T>(__atomic_fetch_or(bits, operand, order));
    else if constexpr (is_same<Combiner, Xor>) return bit_cast<T>(__atomic_fetch_xor(bits, operand, order));
#endif
    else return atomic_by_retrying<Combiner>(address, value);
}

}  // namespace kb
