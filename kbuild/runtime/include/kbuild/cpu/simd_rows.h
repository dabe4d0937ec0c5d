// Two to four neighbouring elements of up to 4 bytes for each thread, as in a tensor of shape [N, 3]. Each thread's row
// moves in one piece, wherever it is, and shuffles turn the rows into a vector for each column.
#pragma once

#include <kbuild/cpu/simd_memory.h>

namespace kb::simd { namespace {

// How far each later column is from the first. They are neighbours unless the tensor is strided.
struct Columns {
    int second, third = 2, fourth = 3;
    int unused = 0;  // without it g++ passes the last register through memory, and stalls on that

    KB_INLINE bool adjacent() const { return second == 1 && third == 2 && fourth == 3; }
    KB_INLINE int operator[](int column) const { return column == 0 ? 0 : column == 1 ? second : column == 2 ? third : fourth; }
};

template <class... Offset> KB_INLINE Columns columns(Offset... offsets) { return {int(offsets)...}; }

template <class V> using Rows = Array<V, 4>;
template <class V> KB_INLINE Rows<V> rows(V a, V b, V c = V(), V d = V()) { return {{a, b, c, d}}; }
template <class V> KB_INLINE V column(const Rows<V>& rows, int index) { return rows[index]; }

using Quad = Vector<float, 4>;

template <int Half> constexpr int singles(int lane) { return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * lanes; }
template <int Half> constexpr int pairs(int lane) { return lane / 4 * 4 + 2 * Half + lane % 2 + lane % 4 / 2 * lanes; }

// Within each run of four lanes. Vector n of the rows has those of lanes n, n + 4...
template <class V>
KB_INLINE Rows<V> transposed(V a, V b, V c, V d) {
    V low_ab = shuffle<singles<0>>(a, b), high_ab = shuffle<singles<1>>(a, b);
    V low_cd = shuffle<singles<0>>(c, d), high_cd = shuffle<singles<1>>(c, d);
    return rows(shuffle<pairs<0>>(low_ab, low_cd), shuffle<pairs<1>>(low_ab, low_cd),
                shuffle<pairs<0>>(high_ab, high_cd), shuffle<pairs<1>>(high_ab, high_cd));
}

template <int Count>
KB_INLINE Quad load_row(const void* address) {
    if constexpr (Count == 4) return load_whole<Quad>(address);
    Quad row = Quad(Vector<double, 2>{load_whole<double>(address), 0});
    if constexpr (Count == 3) row[2] = load_whole<float>(static_cast<const float*>(address) + 2);
    return row;
}

template <int Count, class T>
KB_INLINE Vector<T> load_every_fourth_row(const T* base, const int* offsets) {
    float32s whole = with_row<0>(float32s{}, load_row<Count>(base + offsets[0]));
    if constexpr (!neon) whole = with_row<1>(whole, load_row<Count>(base + offsets[4]));
    if constexpr (avx512) {
        whole = with_row<2>(whole, load_row<Count>(base + offsets[8]));
        whole = with_row<3>(whole, load_row<Count>(base + offsets[12]));
    }
    return Vector<T>(whole);
}

// Rows that lie end to end are whole vectors. AVX2 is slow to shuffle across those, but slower with narrow elements.
template <int Count, class T>
KB_INLINE bool are_packed(int32s offsets, Columns columns, bools mask) {
    return (!avx2 || sizeof(T) < 4) && columns.adjacent() && all(mask & (offsets == spread({offsets[0], Count})));
}

// Lane n is element Picks::place(n) of the vectors laid end to end.
template <class Picks, int Part>
constexpr int from_part(int lane) {
    int place = Picks::place(lane);
    return Part == 1 ? place % (2 * lanes) : place / lanes == Part ? lanes + place % lanes : lane;
}

template <class Picks, int Count, class V>
KB_INLINE uint32s picked(const Rows<V>& parts) {
    uint32s last = convert<uint>(Vector<Bits<Element<V>>>(parts[Count - 1]));
    if constexpr (Count == 1) return last;
    else return shuffle<from_part<Picks, Count - 1>>(picked<Picks, Count - 1>(parts), last);
}

template <int Count, int Index> struct Unpacking { static constexpr int place(int lane) { return lane * Count + Index; } };

template <int Count, int Index>
struct Packing {
    static constexpr int place(int lane) { return (Index * lanes + lane) % Count * lanes + (Index * lanes + lane) / Count; }
};

template <template <int, int> class Picks, int Count, class V>
KB_INLINE Rows<V> rearranged(const Rows<V>& parts) {
    using Narrow = Bits<Element<V>>;
    Rows<V> result = rows(V(convert<Narrow>(picked<Picks<Count, 0>, Count>(parts))),
                          V(convert<Narrow>(picked<Picks<Count, 1>, Count>(parts))));
    if constexpr (Count > 2) result[2] = V(convert<Narrow>(picked<Picks<Count, 2>, Count>(parts)));
    if constexpr (Count > 3) result[3] = V(convert<Narrow>(picked<Picks<Count, 3>, Count>(parts)));
    return result;
}

// Processors do not see that rows make a stream. If they are dense, the calls for a row's parts cover a later group's.
template <int Count, class T>
KB_INLINE void prefetch_rows(const T* base, Run offsets, uint column) {
    const T* ahead = base + (offsets.first + 2 * lanes * offsets.step + int(column) * lanes) + 1024 / sizeof(T);
    KB_UNROLL
    for (int part = 0; part < Count * lanes; part += 64 / sizeof(T)) __builtin_prefetch(ahead + part);
}

template <int Count, class T>
KB_NOINLINE Rows<Vector<T>> load_rows(const T* base, int32s offsets, Columns columns, bools mask) {
    if (are_packed<Count, T>(offsets, columns, mask)) {
        Rows<Vector<T>> parts;
        KB_UNROLL
        for (int part = 0; part < Count; part++) parts[part] = load_whole<Vector<T>>(base + offsets[0] + part * lanes);
        return rearranged<Unpacking, Count>(parts);
    }
    if constexpr (sizeof(T) == 4) {
        if (KB_LIKELY(columns.adjacent() && any(mask))) {
            Listed listed(KB_LIKELY(all(mask)) ? offsets : mask ? offsets : splat(int(offsets[first_lane(mask)])));
            const int* at = listed.offsets;
            return transposed(load_every_fourth_row<Count>(base, at), load_every_fourth_row<Count>(base, at + 1),
                              load_every_fourth_row<Count>(base, at + 2), load_every_fourth_row<Count>(base, at + 3));
        }
    }
    Rows<Vector<T>> result = {};
    for (int column = 0; column < Count; column++) result[column] = gather(base + columns[column], offsets, mask);
    return result;
}

// Rows that the compiler knows to lie end to end, as a tile's do. A call would spill the registers of the loop that reads it.
template <int Count, class T>
KB_INLINE Rows<Vector<T>> load_rows(const T* base, Run offsets, Columns columns, bools mask) {
    if constexpr (sizeof(T) == 4) {
        if (KB_LIKELY(columns.adjacent() && all(mask))) {
            const T* first = base + offsets.first;
            constexpr int at[] = {0, 0, 0, 0, 4 * Count, 0, 0, 0, 8 * Count, 0, 0, 0, 12 * Count};
            return transposed(load_every_fourth_row<Count>(first, at), load_every_fourth_row<Count>(first + Count, at),
                              load_every_fourth_row<Count>(first + 2 * Count, at), load_every_fourth_row<Count>(first + 3 * Count, at));
        }
    }
    return load_rows<Count>(base, spread(offsets), columns, mask);
}

// Calls body(offset, the address of the row's values) for each lane that is on.
template <class V, class Body>
KB_INLINE void each_row(int32s offsets, bools mask, V a, V b, V c, V d, Body body) {
    Rows<V> turned = transposed(a, b, c, d);
    asm("" : "+m"(turned));
    Listed listed(offsets);
    auto one = [&](int lane) __attribute__((always_inline)) {
        body(listed.offsets[lane], reinterpret_cast<const Element<V>*>(&turned[lane & 3]) + (lane & ~3));
    };
    if (!KB_LIKELY(all(mask))) return each_active(mask, one);
    KB_UNROLL
    for (int lane = 0; lane < lanes; lane++) one(lane);
}

template <int Count, class T, class V = Vector<T>>
KB_NOINLINE void store_rows(T* base, int32s offsets, Columns columns, bools mask, V a, V b, V c = V(), V d = V()) {
    Rows<V> values = rows(a, b, c, d);
    if (are_packed<Count, T>(offsets, columns, mask)) {
        Rows<V> parts = rearranged<Packing, Count>(values);
        KB_UNROLL
        for (int part = 0; part < Count; part++) store_whole(base + offsets[0] + part * lanes, parts[part]);
        return;
    }
    if constexpr (sizeof(T) == 4) {
        auto copy = [base](int offset, const T* row) { __builtin_memcpy(base + offset, row, 4 * Count); };
        if (KB_LIKELY(columns.adjacent())) return each_row(offsets, mask, a, b, c, d, copy);
    }
    for (int column = 0; column < Count; column++) scatter(base + columns[column], offsets, mask, values[column]);
}

} }  // namespace kb::simd
