// Two to four neighbouring 4-byte elements for each thread, as in a tensor of shape [N, 3]. Each thread's row moves
// in one piece, wherever it is, and shuffles turn the rows into a vector for each column.
#pragma once

#include "simd_memory.h"

namespace kb::simd { namespace {

// How far each later column is from the first. They are neighbours unless the tensor is strided.
struct Columns {
    int second, third = 2, fourth = 3;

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

template <int Place>
KB_INLINE float32s with_row(float32s whole, Quad row) {
    asm(KB_WIDE("vinsertf32x4", "vinsertf128") " %3, %2, %1, %0"
        : "=" KB_REGISTER(whole) : KB_REGISTER(whole), KB_REGISTER(row), "n"(Place));
    return whole;
}

template <int Count, class T>
KB_INLINE Vector<T> load_every_fourth_row(const T* base, const int* offsets) {
    float32s whole = with_row<0>(float32s{}, load_row<Count>(base + offsets[0]));
    whole = with_row<1>(whole, load_row<Count>(base + offsets[4]));
    if constexpr (avx512) {
        whole = with_row<2>(whole, load_row<Count>(base + offsets[8]));
        whole = with_row<3>(whole, load_row<Count>(base + offsets[12]));
    }
    return Vector<T>(whole);
}

// Offsets in memory, since taking each out of a register costs more than loading it.
struct Listed {
    int offsets[lanes];

    KB_INLINE explicit Listed(int32s all) {
        store_whole(offsets, all);
        asm("" : "+m"(offsets));
    }
};

template <int Count, class T>
KB_NOINLINE Rows<Vector<T>> load_rows(const T* base, int32s offsets, Columns columns, bools mask) {
    if (!KB_LIKELY(columns.adjacent() && any(mask))) {
        Rows<Vector<T>> result = {};
        for (int column = 0; column < Count; column++) result[column] = gather_words(base, offsets + columns[column], mask);
        return result;
    }
    Listed listed(KB_LIKELY(all(mask)) ? offsets : mask ? offsets : splat(int(offsets[first_lane(mask)])));
    const int* at = listed.offsets;
    return transposed(load_every_fourth_row<Count>(base, at), load_every_fourth_row<Count>(base, at + 1),
                      load_every_fourth_row<Count>(base, at + 2), load_every_fourth_row<Count>(base, at + 3));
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
    if (KB_LIKELY(columns.adjacent())) {
        each_row(offsets, mask, a, b, c, d, [base](int offset, const T* row) { __builtin_memcpy(base + offset, row, 4 * Count); });
    } else {
        for (int column = 0; column < Count; column++) store(base + columns[column], offsets, mask, rows(a, b, c, d)[column]);
    }
}

} }  // namespace kb::simd
