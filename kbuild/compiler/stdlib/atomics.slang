// Atomic operations on `groupshared` memory, and through pointers into tensors.

void InterlockedAdd<T : IArithmetic & __NumericType>(__ref T place, T value) { __atomic("atomic.add", place, value); }
void InterlockedAdd<T : IArithmetic & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.add", place, value); }
void InterlockedMin<T : IArithmetic & __NumericType>(__ref T place, T value) { __atomic("atomic.min", place, value); }
void InterlockedMin<T : IArithmetic & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.min", place, value); }
void InterlockedMax<T : IArithmetic & __NumericType>(__ref T place, T value) { __atomic("atomic.max", place, value); }
void InterlockedMax<T : IArithmetic & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.max", place, value); }
void InterlockedAnd<T : IInteger & __NumericType>(__ref T place, T value) { __atomic("atomic.and", place, value); }
void InterlockedAnd<T : IInteger & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.and", place, value); }
void InterlockedOr<T : IInteger & __NumericType>(__ref T place, T value) { __atomic("atomic.or", place, value); }
void InterlockedOr<T : IInteger & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.or", place, value); }
void InterlockedXor<T : IInteger & __NumericType>(__ref T place, T value) { __atomic("atomic.xor", place, value); }
void InterlockedXor<T : IInteger & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic.xor", place, value); }
void InterlockedExchange<T : IArithmetic & __NumericType>(__ref T place, T value) { __atomic("atomic", place, value); }
void InterlockedExchange<T : IArithmetic & __NumericType>(__ref T place, T value, out T old) { old = __atomic("atomic", place, value); }
void InterlockedCompareStore<T : IArithmetic & __NumericType>(__ref T place, T expected, T value) { __atomic("compare_exchange", place, expected, value); }
void InterlockedCompareExchange<T : IArithmetic & __NumericType>(__ref T place, T expected, T value, out T old) { old = __atomic("compare_exchange", place, expected, value); }
void InterlockedCompareStoreFloatBitwise(__ref float place, float expected, float value) { InterlockedCompareStore(place, expected, value); }
void InterlockedCompareExchangeFloatBitwise(__ref float place, float expected, float value, out float old) { InterlockedCompareExchange(place, expected, value, old); }

enum MemoryOrder { Relaxed, Acquire, Release, AcquireRelease, SeqCst }
// Any order but the relaxed one puts a fence on each side of the operation.
void __fence(MemoryOrder order) { order == MemoryOrder.Relaxed ? (void)0 : DeviceMemoryBarrier(); }
T __fenced<T>(T result, MemoryOrder order) { return __fence(order), result; }

T __atomic_add<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.add", place, value), order); }
T __atomic_min<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.min", place, value), order); }
T __atomic_max<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.max", place, value), order); }
T __atomic_and<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.and", place, value), order); }
T __atomic_or<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.or", place, value), order); }
T __atomic_xor<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic.xor", place, value), order); }
T __atomic_exchange<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("atomic", place, value), order); }
T __atomic_compare_exchange<T : IArithmetic & __NumericType>(__ref T place, T expected, T value, MemoryOrder order = MemoryOrder.Relaxed, MemoryOrder failing = MemoryOrder.Relaxed) { return __fence(order), __fenced(__atomic("compare_exchange", place, expected, value), order); }
T __atomic_sub<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_add(place, -value, order); }
T __atomic_increment<T : IArithmetic & __NumericType>(__ref T place, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_add(place, T(1), order); }
T __atomic_decrement<T : IArithmetic & __NumericType>(__ref T place, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_sub(place, T(1), order); }

void __atomic_reduce_add<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_add(place, value, order); }
void __atomic_reduce_sub<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_sub(place, value, order); }
void __atomic_reduce_min<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_min(place, value, order); }
void __atomic_reduce_max<T : IArithmetic & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_max(place, value, order); }
void __atomic_reduce_and<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_and(place, value, order); }
void __atomic_reduce_or<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_or(place, value, order); }
void __atomic_reduce_xor<T : IInteger & __NumericType>(__ref T place, T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_xor(place, value, order); }
void __atomic_reduce_inc<T : IArithmetic & __NumericType>(__ref T place, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_increment(place, order); }
void __atomic_reduce_dec<T : IArithmetic & __NumericType>(__ref T place, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_decrement(place, order); }

struct Atomic<T : IAtomicable>
{
    private T held;
    __implicit_conversion __init(T value) { held = value; }
    [mutating] T load(MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_compare_exchange(held, T(0), T(0), order); }
    [mutating] void store(T value, MemoryOrder order = MemoryOrder.Relaxed) { __atomic_exchange(held, value, order); }
    [mutating] T compareExchange(T expected, T value, MemoryOrder order = MemoryOrder.Relaxed, MemoryOrder failing = MemoryOrder.Relaxed) { return __atomic_compare_exchange(held, expected, value, order); }
    [mutating] T exchange(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_exchange(held, value, order); }
    [mutating] T add(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_add(held, value, order); }
    [mutating] T sub(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_sub(held, value, order); }
    [mutating] T min(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_min(held, value, order); }
    [mutating] T max(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_max(held, value, order); }
    [mutating] T and(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_and(held, value, order); }
    [mutating] T or(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_or(held, value, order); }
    [mutating] T xor(T value, MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_xor(held, value, order); }
    [mutating] T increment(MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_increment(held, order); }
    [mutating] T decrement(MemoryOrder order = MemoryOrder.Relaxed) { return __atomic_decrement(held, order); }
}
