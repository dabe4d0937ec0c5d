// Loads, stores and atomics for a group of threads. Offsets count elements, and mean nothing in lanes that are off.
// Only the contiguous case is inline; the rest is compiled once for a file.
#pragma once

#include <kbuild/common/atomic.h>
#include <kbuild/cpu/simd_arithmetic.h>

namespace kb::simd { namespace {

// Offsets in equal steps from lane to lane.
struct Run {
    int first, step;
};

KB_INLINE Run run(uint first, uint step) { return {int(first), int(step)}; }
KB_INLINE int32s spread(Run offsets) { return offsets.first + offsets.step * lane_numbers(); }

// Offsets are often consecutive, as those from `i / width` and `i % width` are. Some lane must be on.
KB_INLINE bool runs(int32s offsets, bools mask, Run& found) {
    int lane = first_lane(mask);
    found.first = offsets[lane] - lane * found.step;
    return !any(mask & (offsets != spread(found)));
}

// A private variable: each of its scalars becomes a vector.
template <int Bytes> struct alignas(64) Private { char bytes[Bytes * lanes]; };
KB_INLINE Run private_run(uint offset) { return run(offset * lanes, 1); }
KB_INLINE int32s private_offsets(int32s offsets) { return offsets * lanes + lane_numbers(); }

// Offsets in memory, since taking each out of a register costs more than loading it.
struct Listed {
    int offsets[lanes];

    KB_INLINE explicit Listed(int32s all) {
        store_whole(offsets, all);
        asm("" : "+m"(offsets));
    }
};

template <class T>
KB_NOINLINE Vector<T> gather(const T* base, int32s offsets, bools mask) {
    if constexpr (has_gather<T>) return gather_at_once(base, offsets, mask);
    Listed listed(offsets);
    T loaded[lanes] = {};
    each_active(mask, [&](int lane) { loaded[lane] = base[listed.offsets[lane]]; });
    return load_whole<Vector<T>>(loaded);
}

template <class T>
KB_NOINLINE void scatter(T* base, int32s offsets, bools mask, Vector<T> values) {
    Listed listed(offsets);
    T given[lanes];
    store_whole(given, values);
    auto one = [&](int lane) { base[listed.offsets[lane]] = given[lane]; };
    if (!all(mask)) return each_active(mask, one);
    KB_UNROLL
    for (int lane = 0; lane < lanes; lane++) one(lane);
}

template <class T>
KB_NOINLINE Vector<T> load_some(const T* base, int first, int step, bools mask) {
    if constexpr (has_masked_form<T>)
        if (step == 1) return load_masked(base + first, mask);
    return gather(base, spread({first, step}), mask);
}

template <class T>
KB_NOINLINE void store_some(T* base, int first, int step, bools mask, Vector<T> values) {
    if constexpr (has_masked_form<T>)
        if (step == 1) return store_masked(base + first, mask, values);
    scatter(base, spread({first, step}), mask, values);
}

constexpr int opposite_lane(int lane) { return lanes - 1 - lane; }

// Only where the compiler sees the step, so that other accesses gain no code.
KB_INLINE bool descends(Run offsets, bools mask) { return __builtin_constant_p(offsets.step) && offsets.step == -1 && all(mask); }

template <class T>
KB_INLINE Vector<T> load(const T* base, Run offsets, bools mask) {
    if (descends(offsets, mask)) {
        auto loaded = load_whole<Vector<T>>(base + offsets.first - (lanes - 1));
        return shuffle<opposite_lane>(loaded, loaded);
    }
    if (KB_LIKELY(offsets.step == 1 && all(mask))) return load_whole<Vector<T>>(base + offsets.first);
    if (offsets.step == 0 && all(mask)) return splat(base[offsets.first]);
    return load_some(base, offsets.first, offsets.step, mask);
}

template <class T>
KB_INLINE void store(T* base, Run offsets, bools mask, Vector<T> values) {
    if (descends(offsets, mask)) store_whole(base + offsets.first - (lanes - 1), shuffle<opposite_lane>(values, values));
    else if (KB_LIKELY(offsets.step == 1 && all(mask))) store_whole(base + offsets.first, values);
    else store_some(base, offsets.first, offsets.step, mask, values);
}

// A thread's own variable has room for every lane, whether that is on or not.
template <class T>
KB_INLINE Vector<T> load_private(const T* base, Run offsets, bools) { return load_whole<Vector<T>>(base + offsets.first); }

template <class T>
KB_INLINE void store_private(T* base, Run offsets, bools mask, Vector<T> values) {
    store_whole(base + offsets.first, select(mask, values, load_private(base, offsets, mask)));
}

template <class T>
KB_NOINLINE Vector<T> load(const T* base, int32s offsets, bools mask) {
    if (!any(mask)) return Vector<T>{};
    if (Run adjacent{0, 1}; runs(offsets, mask, adjacent)) return load(base, adjacent, mask);
    if (Run same{0, 0}; runs(offsets, mask, same)) return splat(base[same.first]);
    return gather(base, offsets, mask);
}

template <class T>
KB_NOINLINE void store(T* base, int32s offsets, bools mask, Vector<T> values) {
    if (Run adjacent{0, 1}; any(mask) && runs(offsets, mask, adjacent)) store(base, adjacent, mask, values);
    else scatter(base, offsets, mask, values);
}

template <class T> KB_INLINE void prefetch(const T* base, int offset) { __builtin_prefetch(base + offset); }

// `alone` says that no other worker can reach this memory.
template <class Combiner, class T, class V>
KB_NOINLINE V atomic(bool alone, T* base, int32s offsets, bools mask, V values) {
    V results = {};
    each_active(mask, [&](int lane) {
        T *address = base + offsets[lane], value;
        if constexpr (is_same<T, bool>) value = values[lane];  // a lane of a mask has all of its bits set
        else value = bit_cast<T>(values[lane]);
        T old = alone ? *address : kb::atomic<Combiner>(address, value);
        if (alone) *address = combine<Combiner>(old, value);
        if constexpr (is_same<T, bool>) results[lane] = -old;
        else results[lane] = bit_cast<Element<V>>(old);
    });
    return results;
}

// An add or an exchange in a block's own memory, where a run of offsets needs no step for each lane.
template <class Combiner, class T>
KB_INLINE Vector<T> update(T* base, Run offsets, bools mask, Vector<T> values) {
    constexpr bool adds = is_same<Combiner, Add>;
    if (offsets.step != 0) {
        Vector<T> old = load(base, offsets, mask);
        store(base, offsets, mask, adds ? old + values : values);
        return old;
    }
    if (!adds || !any(mask)) return atomic<Combiner>(true, base, spread(offsets), mask, values);
    values = select(mask, values, Vector<T>{});
    Vector<T> old = splat(base[offsets.first]);
    base[offsets.first] += over_lanes<Add>(values);
    for (int lane = 1; lane < lanes; lane++) old[lane] = old[lane - 1] + values[lane - 1];  // seldom used, and so dropped
    return old;
}

template <class Combiner, class T>
KB_NOINLINE Vector<T> update_some(T* base, int32s offsets, bools mask, Vector<T> values) {
    if (Run adjacent{0, 1}; runs(offsets, mask, adjacent)) return update<Combiner>(base, adjacent, mask, values);
    return atomic<Combiner>(true, base, offsets, mask, values);
}

template <class Combiner, class T>
KB_INLINE Vector<T> update(T* base, int32s offsets, bools mask, Vector<T> values) {
    if (!any(mask)) return Vector<T>{};
    if (Run same{0, 0}; runs(offsets, mask, same)) return update<Combiner>(base, same, mask, values);
    return update_some<Combiner>(base, offsets, mask, values);
}

template <class T, class V>
KB_NOINLINE V compare_exchange(T* base, int32s offsets, bools mask, V expected, V desired) {
    V results = {};
    each_active(mask, [&](int lane) {
        results[lane] = kb::compare_exchange(reinterpret_cast<Element<V>*>(base + offsets[lane]), expected[lane], desired[lane]);
    });
    return results;
}

} }  // namespace kb::simd
