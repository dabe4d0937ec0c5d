// A `CoopMat` of R x C, as it is stored: each lane's pairs of its blocks, row by row. The whole warp makes each call.
#pragma once

#include <kbuild/cuda/squares.h>

namespace kb {

template <class T, int R, int C> using Share = Array<T, R * C / 32>;

template <int C, class T, int N>
KB_INLINE Pair<T> block_of(const Array<T, N>& tile, int r, int c) {
    return Pair<T>::of(tile.at[r * C / 4 + 2 * c], tile.at[r * C / 4 + 2 * c + 1]);
}

template <int C, class T, int N>
KB_INLINE void set_block(Array<T, N>& tile, int r, int c, Pair<T> pair) {
    KB_EACH(j, 2) tile.at[r * C / 4 + 2 * c + j] = pair[j];
}

template <int C, class T, int N>
KB_INLINE Square<T> square_of(const Array<T, N>& tile, int down, int across) {
    Square<T> square;
    KB_EACH(r, 2) KB_EACH(c, 2) square.at[r][c] = block_of<C>(tile, 2 * down + r, 2 * across + c);
    return square;
}

template <int C, class T, int N>
KB_INLINE void set_square(Array<T, N>& tile, int down, int across, const Square<T>& square) {
    KB_EACH(r, 2) KB_EACH(c, 2) set_block<C>(tile, 2 * down + r, 2 * across + c, square.at[r][c]);
}

template <int R, int C, class T>
KB_INLINE Share<T, R, C> flip(const Share<T, R, C>& tile) {
    Share<T, R, C> result;
    KB_EACH(r, R / 8) KB_EACH(c, C / 8) set_block<R>(result, c, r, transposed(block_of<C>(tile, r, c)));
    return result;
}

template <int M, int N, int K, class T, class Sum>
KB_INLINE Share<Sum, M, N> multiply(const Share<T, M, K>& a, const Share<T, N, K>& b, Share<Sum, M, N> c) {
    KB_EACH(k, K / 16) KB_EACH(n, N / 16) KB_EACH(m, M / 16) {
        Square<Sum> sums = square_of<N>(c, m, n);
        multiply_squares(sums, square_of<K>(a, m, k), square_of<K>(b, n, k));
        set_square<N>(c, m, n, sums);
    }
    return c;
}

// Tensors.

template <int R, int C, int bytes, class T>
KB_INLINE bool is_plain(const Matrix<T>& matrix, int64 row, int64 column) {
    return matrix.has(row, column) && matrix.has(row + R - 1, column + C - 1) && matrix.template moves_by<bytes>(column);
}

template <int C, bool writes, class T, int N>
KB_NOINLINE void move_by_elements(Array<T, N>& tile, Matrix<T> matrix, int64 top, int64 left) {
#pragma unroll 4
    for (int i = 0; i < N; i++) {
        int64 row = top + i / (C / 4) * 8 + own_row(), column = left + i % (C / 4) / 2 * 8 + own_column() + i % 2;
        if (!writes) tile.at[i] = matrix.has(row, column) ? *matrix.at(row, column) : T{};
        else if (matrix.has(row, column)) *matrix.at(row, column) = tile.at[i];
    }
}

template <int R, int C, bool transposes, class T>
KB_INLINE Share<T, R, C> read_tile(const Matrix<T>& matrix, int64 row, int64 column) {
    if constexpr (transposes) return flip<C, R, T>(read_tile<C, R, false>(matrix, row, column));
    Share<T, R, C> tile, copy;
    if (is_plain<R, C, sizeof(Pair<T>)>(matrix, row, column)) {
        KB_EACH(r, R / 8) {
            auto pairs = reinterpret_cast<const Pair<T>*>(matrix.at(row + 8 * r + own_row(), column + own_column()));
            KB_EACH(c, C / 8) set_block<C>(tile, r, c, pairs[4 * c]);
        }
        return tile;
    }
    move_by_elements<C, false>(copy, matrix, row, column);
    return copy;
}

template <int R, int C, bool transposes, class T>
KB_INLINE void write_tile(const Matrix<T>& matrix, int64 row, int64 column, const Share<T, R, C>& tile) {
    if constexpr (transposes) return write_tile<C, R, false>(matrix, row, column, flip<R, C, T>(tile));
    if (is_plain<R, C, sizeof(Pair<T>)>(matrix, row, column)) {
        KB_EACH(r, R / 8) {
            auto pairs = reinterpret_cast<Pair<T>*>(matrix.at(row + 8 * r + own_row(), column + own_column()));
            KB_EACH(c, C / 8) {
                Pair<T> pair = block_of<C>(tile, r, c);
                pairs[4 * c] = pair;
            }
        }
        return;
    }
    Share<T, R, C> copy = tile;
    move_by_elements<C, true>(copy, matrix, row, column);
}

// Shared memory.

template <int R, int C, bool transposes, bool is_second, class T>
KB_INLINE Share<T, R, C> load_tile(const char* first, uint pitch) {
    Share<T, R, C> tile;
    KB_EACH(c, C / 16) KB_EACH(r, R / 16) {
        const char* corner = first + 16 * (transposes ? c * pitch + r * sizeof(T) : r * pitch + c * sizeof(T));
        set_square<C>(tile, r, c, load_square<T, transposes, is_second>(corner, pitch));
    }
    return tile;
}

template <class T>
KB_INLINE Matrix<T> matrix_in(T* first, uint stride) {
    return {reinterpret_cast<char*>(first), int64(stride) * int64(sizeof(T)), sizeof(T), __INT32_MAX__, __INT32_MAX__};
}

template <int R, int C, bool transposes, bool is_second, class T>
KB_INLINE Share<T, R, C> read_array(const Matrix<T>& matrix) {
    if (R % 16 || C % 16 || !__all_sync(full_warp, matrix.template moves_by<16>(0))) return read_tile<R, C, transposes>(matrix, 0, 0);
    return load_tile<R, C, transposes, is_second, T>(matrix.first, uint(matrix.row_stride));
}

// Tiles that are fetched an iteration ahead. R and C are those in memory.

template <class T, int C> constexpr uint staged_pitch = C * sizeof(T) + 16;

KB_INLINE void start_copy(char* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint(__cvta_generic_to_shared(to))), "l"(from));
#else
    *reinterpret_cast<Wide<16>::Type*>(to) = *static_cast<const Wide<16>::Type*>(from);
#endif
}

// The whole block calls. It then sees the tiles that were on their way, and has done with those before.
KB_INLINE void await_tiles() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;");
#endif
    __syncthreads();
}

template <int R, int C, class T>
KB_NOINLINE void fetch_edge(char* to, Matrix<T> matrix, int64 top, int64 left, uint rank, uint threads) {
    constexpr uint word = 16 / sizeof(T);
    for (uint piece = rank; piece < R * C / word; piece += threads) {
        uint row = piece / (C / word), column = piece % (C / word) * word;
        char* place = to + row * staged_pitch<T, C> + column * sizeof(T);
        const T* from = matrix.at(top + row, left + column);
        bool is_whole = matrix.has(top + row, left + column) && matrix.has(top + row, left + column + word - 1);
        if (is_whole && matrix.column_stride == sizeof(T) && is_aligned<16>(from)) {
            start_copy(place, from);
            continue;
        }
        Array<T, word> values;
        KB_EACH(j, word) values.at[j] = matrix.has(top + row, left + column + j) ? *matrix.at(top + row, left + column + j) : T{};
        move<Write, word, true>(reinterpret_cast<T*>(place), values);
    }
}

template <int R, int C, uint threads, class T>
KB_INLINE void fetch_whole(char* to, const Matrix<T>& matrix, int64 top, int64 left, uint rank) {
    constexpr uint across = C * sizeof(T) / 16, down = threads / across, pitch = staged_pitch<T, C>;
    uint row = rank / across, column = rank % across * 16;
    const char* from = reinterpret_cast<const char*>(matrix.at(top + row, left)) + column;
    KB_EACH(turn, (R + down - 1) / down) {
        if (R % down == 0 || turn * down + row < R) start_copy(to + (turn * down + row) * pitch + column, from);
        from += down * matrix.row_stride;
    }
}

// A tile that `is_shared` is the whole block's, and any other its warp's own. The usual blocks get code of their own.
template <int R, int C, bool is_shared, class T>
KB_INLINE void fetch_tile(uint offset, const Matrix<T>& matrix, int64 top, int64 left) {
    constexpr uint usual = is_shared ? 128 : 32;
    uint rank = is_shared ? rank_in_block() : own_lane(), threads = is_shared ? threads_in_block() : 32;
    char* to = workspace(offset);
    if constexpr (usual % (C * sizeof(T) / 16) == 0) {
        if (is_plain<R, C, 16>(matrix, top, left)) {
            if (threads == usual) return fetch_whole<R, C, usual>(to, matrix, top, left, rank);
            if (threads == 2 * usual) return fetch_whole<R, C, 2 * usual>(to, matrix, top, left, rank);
        }
    }
    fetch_edge<R, C>(to, matrix, top, left, rank, threads);
}

template <class T, int R, int C, bool transposes, bool is_second>
KB_INLINE Share<T, R, C> fetched_tile(uint offset) {
    return load_tile<R, C, transposes, is_second, T>(workspace(offset), staged_pitch<T, transposes ? R : C>);
}

}  // namespace kb
