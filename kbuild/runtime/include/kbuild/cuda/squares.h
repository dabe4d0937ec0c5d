// Matrices of 16 x 16 that a warp holds, and the tensor cores' instructions for them. The whole warp makes each call.
//
// A square is four blocks of 8 x 8. Each lane has a pair of each block, at row `lane / 4` and column `lane % 4 * 2`.
// Shuffles stand in for an instruction that a type or an architecture lacks.
#pragma once

#include <kbuild/common/half.h>
#include <kbuild/cuda/spans.h>

#define KB_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

namespace kb {

template <class T, bool is_packed = sizeof(T) == 2>
struct alignas(2 * sizeof(T)) Pair {
    T first, second;

    KB_INLINE static Pair of(T first, T second) { return {first, second}; }
    KB_INLINE T operator[](int index) const { return index ? second : first; }
};

// The compiler must not see through the packing, or it would keep each half in a register of its own.
template <class T>
struct Pair<T, true> {
    uint bits;

    KB_INLINE static Pair of(T first, T second) {
        Pair pair;
        asm("mov.b32 %0, {%1, %2};" : "=r"(pair.bits) : "h"(bit_cast<uint16>(first)), "h"(bit_cast<uint16>(second)));
        return pair;
    }

    KB_INLINE T operator[](int index) const {
        uint16 first, second;
        asm("mov.b32 {%0, %1}, %2;" : "=h"(first), "=h"(second) : "r"(bits));
        return bit_cast<T>(index ? second : first);
    }
};

template <class T> struct Square { Pair<T> at[2][2]; };

template <class T> constexpr bool is_narrow = is_same<T, half> || is_same<T, bfloat16> || is_same<T, float8_e4m3fn> || is_same<T, float8_e5m2>;

template <class To, class From>
KB_INLINE To converted(From value) {
    if constexpr (is_same<To, From>) return value;
    else if constexpr (is_narrow<From>) return converted<To>(to_float(value));
    else if constexpr (is_narrow<To> && is_same<From, double>) return To::from(value);
    else if constexpr (is_narrow<To>) return To::from(float(value));
    else return To(value);
}

KB_INLINE uint own_row() { return own_lane() / 4; }
KB_INLINE uint own_column() { return own_lane() % 4 * 2; }

template <class T>
KB_INLINE T in_lane(T value, uint lane) {
    return from_word<T>(__shfl_sync(full_warp, to_word(value), lane));
}

template <class T>
KB_INLINE Pair<T> transposed(Pair<T> block) {
    if constexpr (sizeof(T) == 2) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(block.bits) : "r"(block.bits));
        return block;
    } else {
        T found[2];
        KB_EACH(j, 2) {
            uint lane = (own_column() + j) * 4 + own_row() / 2;
            T even = in_lane(block[0], lane), odd = in_lane(block[1], lane);
            found[j] = own_row() % 2 ? odd : even;
        }
        return Pair<T>::of(found[0], found[1]);
    }
}

// From shared memory, whose rows are `pitch` bytes apart and aligned to 16. A product's first factor needs its blocks in
// registers column by column, and one that `is_second` row by row.
template <class T, bool transposes, bool is_second>
KB_INLINE Square<T> load_square(const char* first, uint pitch) {
    Square<T> square;
    auto& at = square.at;
    if constexpr (sizeof(T) == 2) {
        uint lane = own_lane(), low = lane / 8 % 2, high = lane / 16;
        uint row = lane % 8 + 8 * (transposes != is_second ? high : low), column = transposes != is_second ? low : high;
        uint address = uint(__cvta_generic_to_shared(first)) + row * pitch + 16 * column;
        uint &a = at[0][0].bits, &b = at[!is_second][is_second].bits, &c = at[is_second][!is_second].bits, &d = at[1][1].bits;
        if constexpr (transposes)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address));
    } else {
        auto read = [=](uint row, uint column) {
            return reinterpret_cast<const T*>(first + (transposes ? column : row) * pitch)[transposes ? row : column];
        };
        KB_EACH(r, 2) KB_EACH(c, 2) {
            uint row = 8 * r + own_row(), column = 8 * c + own_column();
            at[r][c] = Pair<T>::of(read(row, column), read(row, column + 1));
        }
    }
    return square;
}

template <class Sum, class T>
KB_NOINLINE Square<Sum> multiply_by_shuffles(Square<Sum> sums, Square<T> a, Square<T> b) {
    KB_EACH(block, 2) KB_EACH(source, 4) KB_EACH(k, 2) {
        auto factor = [&](const Square<T>& square, int r, uint row) {
            return converted<Sum>(in_lane(square.at[r][block][k], 4 * row + source));
        };
        Sum lefts[] = {factor(a, 0, own_row()), factor(a, 1, own_row())};
        KB_EACH(c, 2) {
            Sum first = factor(b, c, own_column()), second = factor(b, c, own_column() + 1);
            KB_EACH(r, 2) sums.at[r][c].first += lefts[r] * first, sums.at[r][c].second += lefts[r] * second;
        }
    }
    return sums;
}

// Adds the product of `a` and the transpose of `b`.
template <class Sum, class T>
KB_INLINE void multiply_squares(Square<Sum>& sums, const Square<T>& a, const Square<T>& b) {
    constexpr bool is_native = is_same<T, half> ? __CUDA_ARCH__ >= 750 : is_same<T, bfloat16> && __CUDA_ARCH__ >= 800;
    if constexpr (!is_native) {
        sums = multiply_by_shuffles(sums, a, b);
    } else {
        KB_EACH(c, 2) {
            Pair<float>&top = sums.at[0][c], &bottom = sums.at[1][c];
            if constexpr (__CUDA_ARCH__ < 800) {
                KB_EACH(k, 2)
                asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" : "+f"(top.first), "+f"(top.second), "+f"(bottom.first), "+f"(bottom.second) : "r"(a.at[0][k].bits), "r"(a.at[1][k].bits), "r"(b.at[c][k].bits));
            } else if constexpr (is_same<T, half>) {
                asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(top.first), "+f"(top.second), "+f"(bottom.first), "+f"(bottom.second) : "r"(a.at[0][0].bits), "r"(a.at[1][0].bits), "r"(a.at[0][1].bits), "r"(a.at[1][1].bits), "r"(b.at[c][0].bits), "r"(b.at[c][1].bits));
            } else {
                asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(top.first), "+f"(top.second), "+f"(bottom.first), "+f"(bottom.second) : "r"(a.at[0][0].bits), "r"(a.at[1][0].bits), "r"(a.at[0][1].bits), "r"(a.at[1][1].bits), "r"(b.at[c][0].bits), "r"(b.at[c][1].bits));
            }
        }
    }
}

// Two dimensions of a tensor. Strides are in bytes.
template <class T>
struct Matrix {
    char* first;
    int64 row_stride, column_stride, rows, columns;

    KB_INLINE T* at(int64 row, int64 column) const { return reinterpret_cast<T*>(first + row * row_stride + column * column_stride); }
    KB_INLINE bool has(int64 row, int64 column) const { return is_below(row, rows) && is_below(column, columns); }

    // Whether pieces of that many bytes can move whole, from that column on.
    template <int bytes>
    KB_INLINE bool moves_by(int64 column) const {
        return column_stride == sizeof(T) && is_aligned<bytes>(at(0, column)) && row_stride % bytes == 0;
    }
};

template <int down, int across, class T>
KB_INLINE Matrix<T> matrix_at(T* first, const View& tensor) {
    return {reinterpret_cast<char*>(first), tensor.stride[down], tensor.stride[across], tensor.size[down], tensor.size[across]};
}

KB_INLINE uint threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }
KB_INLINE char* workspace(uint offset) { return reinterpret_cast<char*>(kb_staging) + offset; }

}  // namespace kb
