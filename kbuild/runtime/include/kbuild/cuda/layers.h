// The `CoopVec`s of a warp's lanes as the rows of one matrix, and their products. The whole block makes each call, and
// `is_active` tells which of its threads asked for it. optimise/cuda/workspace.py lays out the shared memory.
#pragma once

#include <kbuild/common/map.h>
#include <kbuild/cuda/squares.h>
#include <kbuild/cuda/sums.h>

namespace kb {

// Matrices pass through shared memory a panel at a time, whose rows are padded to fall in different banks.
constexpr int panel_pitch = 144;
template <class T> constexpr int panel_side = sizeof(T) > 2 ? 128 / sizeof(T) : 64;

KB_INLINE constexpr int squares_in(int length) { return (length + 15) / 16; }
template <class T> KB_INLINE constexpr int panels_in(int length) { return (length + panel_side<T> - 1) / panel_side<T>; }
template <class T> KB_INLINE constexpr int part_in(int panel, int length) {
    return length - panel * panel_side<T> < panel_side<T> ? length - panel * panel_side<T> : panel_side<T>;
}

// Its 32 rows of N, with zeros to fill the last squares.
template <class T, int N>
struct Fragments {
    Square<T> at[2][squares_in(N)];

    KB_INLINE Pair<T>& block(int r, int c) { return at[r / 2][c / 2].at[r % 2][c % 2]; }
    KB_INLINE const Pair<T>& block(int r, int c) const { return at[r / 2][c / 2].at[r % 2][c % 2]; }
};

// Functions of elements.

template <class T> struct ByRow { T at[4]; };  // a scalar of each thread whose row the lane has a part of

template <class T>
KB_INLINE ByRow<T> by_row(bool, T own) {
    ByRow<T> found;
    KB_EACH(r, 4) found.at[r] = in_lane(own, 8 * r + own_row());
    return found;
}

template <class T> KB_INLINE T element(T scalar, int, int, int) { return scalar; }
template <class T> KB_INLINE T element(const ByRow<T>& scalars, int r, int, int) { return scalars.at[r]; }
template <class T, int N> KB_INLINE T element(const Fragments<T, N>& x, int r, int c, int j) { return x.block(r, c)[j]; }

template <class Function, class T, int N, class... Operands>
KB_INLINE Fragments<T, N> map(Function function, bool, Fragments<T, N> result, const Operands&... operands) {
    KB_EACH(c, (N + 7) / 8) KB_EACH(r, 4) {
        T values[2];
        KB_EACH(j, 2) values[j] = 8 * c + 8 <= N || 8 * c + own_column() + j < N ? function(element(operands, r, c, j)...) : T{};
        result.block(r, c) = Pair<T>::of(values[0], values[1]);
    }
    return result;
}

template <class T> KB_INLINE Pair<T> pair(T scalar, int, int) { return Pair<T>::of(scalar, scalar); }
template <class T> KB_INLINE Pair<T> pair(const ByRow<T>& scalars, int r, int c) { return pair(scalars.at[r], r, c); }
template <class T, int N> KB_INLINE Pair<T> pair(const Fragments<T, N>& x, int r, int c) { return x.block(r, c); }

// A `max` or a `min` of 16-bit floats takes a pair at a time, and needs no conversions.
template <class Combiner, class T, int N, class A, class B>
KB_INLINE Fragments<T, N> extremes(bool, Fragments<T, N> result, const A& a, const B& b) {
    if constexpr (__CUDA_ARCH__ < 800 || N % 8)
        return map([](T x, T y) { return T::from(combine<Combiner>(to_float(x), to_float(y))); }, true, result, a, b);
    else KB_EACH(c, N / 8) KB_EACH(r, 4) {
        uint &to = result.block(r, c).bits, x = pair(a, r, c).bits, y = pair(b, r, c).bits;
        if constexpr (is_same<Combiner, Max> && is_same<T, half>)
            asm("max.f16x2 %0, %1, %2;" : "=r"(to) : "r"(x), "r"(y));
        else if constexpr (is_same<Combiner, Max>)
            asm("max.bf16x2 %0, %1, %2;" : "=r"(to) : "r"(x), "r"(y));
        else if constexpr (is_same<T, half>)
            asm("min.f16x2 %0, %1, %2;" : "=r"(to) : "r"(x), "r"(y));
        else
            asm("min.bf16x2 %0, %1, %2;" : "=r"(to) : "r"(x), "r"(y));
    }
    return result;
}

// The same values, so that what is worked out from them again is not kept from the first time instead.
template <class T, int N>
KB_INLINE Fragments<T, N> afresh(bool, Fragments<T, N> x) {
    if constexpr (sizeof(T) == 2) {
        KB_EACH(r, 4) KB_EACH(c, (N + 7) / 8)
        asm volatile("xor.b32 %0, %0, %1;" : "+r"(x.block(r, c).bits) : "r"(blockDim.z >> 8));
    }
    return x;
}

// Between threads' own vectors and fragments. A panel has a row for each thread, and gradients need two.

KB_INLINE char* staged_row(int panel, uint thread) { return workspace((panel * threads_in_block() + thread) * panel_pitch); }

template <class T>
KB_INLINE Pair<T>& staged_block(int panel, int r, int c) {
    return reinterpret_cast<Pair<T>*>(staged_row(panel, rank_in_block() / 32 * 32 + 8 * r + own_row()))[4 * c + own_column() / 2];
}

template <class T, int N>
KB_INLINE void stage_part(int panel, const Fragments<T, N>& x, int part) {
    KB_EACH(c, 2 * squares_in(part_in<T>(part, N))) KB_EACH(r, 4) staged_block<T>(panel, r, c) = x.block(r, part * panel_side<T> / 8 + c);
}

template <class T, int N>
KB_INLINE Fragments<T, N> to_fragments(bool, const Array<T, N>& own) {
    constexpr int word = 16 / sizeof(T);
    Fragments<T, N> x;
    KB_EACH(part, panels_in<T>(N)) {
        __syncwarp();
        KB_EACH(piece, 16 * squares_in(part_in<T>(part, N)) / word) {
            Array<T, word> values;
            KB_EACH(j, word) values.at[j] = part * panel_side<T> + piece * word + j < N ? own.at[(part * panel_side<T> + piece * word + j) % N] : T{};
            move<Write, word, true>(reinterpret_cast<T*>(staged_row(0, rank_in_block())) + piece * word, values);
        }
        __syncwarp();
        KB_EACH(c, squares_in(part_in<T>(part, N))) KB_EACH(r, 2) {
            const char* first = staged_row(0, rank_in_block() / 32 * 32 + 16 * r) + 16 * c * sizeof(T);
            x.at[r][part * panel_side<T> / 16 + c] = load_square<T, false, false>(first, panel_pitch);
        }
    }
    return x;
}

template <class T, int N>
KB_INLINE Array<T, N> from_fragments(bool, const Fragments<T, N>& x) {
    constexpr int word = 16 / sizeof(T);
    Array<T, N> own;
    KB_EACH(part, panels_in<T>(N)) {
        __syncwarp();
        stage_part(0, x, part);
        __syncwarp();
        KB_EACH(piece, (part_in<T>(part, N) + word - 1) / word) {
            auto values = move<Read, word, true>(reinterpret_cast<T*>(staged_row(0, rank_in_block())) + piece * word);
            KB_EACH(j, word) if (part * panel_side<T> + piece * word + j < N) own.at[part * panel_side<T> + piece * word + j] = values.at[j];
        }
    }
    return own;
}

// A slot holds one matrix for the block, and its key says which. A launch may have too little memory for it.

KB_INLINE uint workspace_bytes() {
    uint bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
}

struct Slot {
    uint key_offset, start, end;

    KB_INLINE bool exists() const { return end <= workspace_bytes(); }
    template <class T> KB_INLINE Matrix<T>& key() const { return *reinterpret_cast<Matrix<T>*>(workspace(key_offset)); }
};

template <class = void>
KB_NOINLINE void clear_workspace(uint start, uint end) {
    for (uint at = start + 16 * rank_in_block(); at < min(end, workspace_bytes()); at += 16 * threads_in_block())
        move<Write, 4, true>(reinterpret_cast<uint*>(workspace(at)), Array<uint, 4>{});
    __syncthreads();
}

// The address that one of the waiting threads gives, or null if there is none.
template <class = void>
KB_NOINLINE char* elect(bool is_waiting, char* own) {
    __shared__ uint64 chosen;
    __syncthreads();
    if (rank_in_block() == 0) chosen = 0;
    __syncthreads();
    if (own_lane() + 1 == __ffs(__ballot_sync(full_warp, is_waiting))) atomic<Exchange>(&chosen, reinterpret_cast<uint64>(own));
    __syncthreads();
    return reinterpret_cast<char*>(chosen);
}

KB_INLINE bool any_thread(bool condition) { return elect(condition, workspace(0)); }

// Calls `serve(matrix, is_own)` for each matrix that some active thread has. One that `is_fixed` is the same for all,
// and is served just once, with a null address if no thread is active.
template <bool is_fixed, class T, class Serve>
KB_INLINE void each_matrix(bool is_waiting, Matrix<T> matrix, Slot slot, Serve serve) {
    char* own = matrix.first;
    do {
        if (!(is_fixed && slot.key<T>().first == own)) matrix.first = elect(is_waiting, own);
        if (!is_fixed && !matrix.first) return;
        bool is_own = is_waiting && matrix.first == own;
        serve(matrix, is_own);
        is_waiting &= !is_own;
    } while (!is_fixed);
}

// Products.

// Copies that many rows, and columns up to a panel's, with zeros to fill the last squares.
template <class T, class Weight>
KB_NOINLINE void copy_panel(char* to, Matrix<Weight> weights, int rows, int left, int columns) {
    constexpr int word = 16 / sizeof(T), across = panel_side<T> / word;
    bool is_plain = is_same<T, Weight> && weights.template moves_by<16>(left);
#pragma unroll 2
    for (int piece = rank_in_block(); piece < 16 * squares_in(rows) * across; piece += threads_in_block()) {
        int row = piece / across, column = piece % across * word;
        Array<T, word> values;
        if (is_plain && row < rows && column + word <= columns) values = move<ReadOnly, word, true>(reinterpret_cast<T*>(weights.at(row, left + column)));
        else KB_EACH(j, word) values.at[j] = row < rows && column + j < columns ? converted<T>(*weights.at(row, left + column + j)) : T{};
        move<Write, word, true>(reinterpret_cast<T*>(to + row * panel_pitch) + column, values);
    }
}

template <class T, class Weight>
KB_NOINLINE void hold_weights(Slot slot, Matrix<Weight> weights, int rows, int columns) {
    for (int part = 0; part < panels_in<T>(columns); part++)
        copy_panel<T>(workspace(slot.start + part * 16 * squares_in(rows) * panel_pitch), weights, rows, part * panel_side<T>, part_in<T>(part, columns));
    __syncthreads();
    if (rank_in_block() == 0) slot.key<Weight>() = weights;
    __syncthreads();
}

// With no slot, weights go through the first panel of rows.
template <class T, class Weight>
KB_NOINLINE const char* pass_weights(Matrix<Weight> weights, int top, int rows, int left, int columns) {
    if (!weights.first) rows = 0;
    weights.first += top * weights.row_stride;
    __syncthreads();
    copy_panel<T>(workspace(0), weights, rows, left, columns);
    __syncthreads();
    return workspace(0);
}

template <class Sum, int Out, bool transposes, bool is_fixed, uint... place, class Weight, class T, int In>
KB_INLINE Fragments<Sum, Out> layer(bool is_active, const Matrix<Weight>& own, const Fragments<T, In>& x) {
    constexpr int M = transposes ? In : Out, K = transposes ? Out : In, side = panel_side<T>;
    constexpr Slot slot{place...};
    static_assert(slot.end - slot.start == panels_in<T>(K) * 16 * squares_in(M) * panel_pitch);
    Fragments<Sum, Out> result = {};
    each_matrix<is_fixed>(is_active, own, slot, [&](const Matrix<Weight>& weights, bool is_own) {
        if (slot.exists() && slot.key<Weight>().first != weights.first) hold_weights<T>(slot, weights, M, K);
        Fragments<Sum, Out> y = {};
        KB_EACH(out, panels_in<T>(Out)) KB_EACH(in, panels_in<T>(In)) {
            int down = transposes ? in : out, across = transposes ? out : in;
            const char* panel = workspace(slot.start + (across * 16 * squares_in(M) + down * side) * panel_pitch);
            if (!slot.exists()) panel = pass_weights<T>(weights, down * side, part_in<T>(down, M), across * side, part_in<T>(across, K));
            KB_EACH(i, squares_in(part_in<T>(in, In))) KB_EACH(o, squares_in(part_in<T>(out, Out))) {
                const char* first = panel + 16 * (transposes ? i * panel_pitch + o * sizeof(T) : o * panel_pitch + i * sizeof(T));
                Square<T> square = load_square<T, transposes, true>(first, panel_pitch);
                KB_EACH(r, 2) multiply_squares(y.at[r][out * side / 16 + o], x.at[r][in * side / 16 + i], square);
            }
        }
        if (!slot.exists()) __syncthreads();
        uint served = is_fixed ? 0 : __ballot_sync(full_warp, is_own);
        KB_EACH(r, 4) KB_EACH(c, (Out + 7) / 8) if (is_fixed || served >> (8 * r + own_row()) & 1) result.block(r, c) = y.block(r, c);
    });
    // An infinite input times the zeros past the last weight is no zero.
    return map([](Sum each) { return each; }, true, Fragments<Sum, Out>{}, result);
}

// Calls `serve(first, lanes)` for each vector that some active lane of the warp has.
template <bool is_fixed, class Serve>
KB_INLINE void each_vector(bool is_active, char* own, Serve serve) {
    for (uint waiting = __ballot_sync(full_warp, is_active); waiting;) {
        char* first = is_fixed ? own : reinterpret_cast<char*>(in_lane(reinterpret_cast<uint64>(own), __ffs(waiting) - 1));
        uint lanes = is_fixed ? waiting : waiting & __ballot_sync(full_warp, own == first);
        serve(first, lanes);
        waiting ^= lanes;
    }
}

template <int N, bool is_fixed, class T>
KB_INLINE Fragments<T, N> bias(bool is_active, const Matrix<T>& own) {
    Fragments<T, N> result = {};
    each_vector<is_fixed>(is_active, own.first, [&](const char* first, uint lanes) {
        int stride = int(own.column_stride);
        first += own_column() * stride;
        KB_EACH(c, (N + 7) / 8) {
            T values[2];
            KB_EACH(j, 2) values[j] = move<ReadOnly, 1, true>(reinterpret_cast<const T*>(first + (8 * c + j) * stride), 8 * c + 8 <= N || 8 * c + own_column() + j < N).at[0];
            KB_EACH(r, 4) if (is_fixed || lanes >> (8 * r + own_row()) & 1) result.block(r, c) = Pair<T>::of(values[0], values[1]);
        }
    });
    return result;
}

// Gradients. A slot holds a matrix's sums square by square, each lane's together.

template <class Sum, class Gradient>
KB_NOINLINE void add_square(Matrix<Gradient> gradient, int top, int left, Square<Sum> sums) {
    bool is_paired = gradient.template moves_by<2 * sizeof(Gradient)>(0);
    KB_EACH(r, 2) KB_EACH(c, 2) {
        int row = top + 8 * r + own_row(), column = left + 8 * c + own_column();
        Array<Gradient, 2> terms{{Gradient(sums.at[r][c][0]), Gradient(sums.at[r][c][1])}};
        if (is_paired && gradient.has(row, column + 1)) move<Add, 2, true>(gradient.at(row, column), terms);
        else KB_EACH(j, 2) if (gradient.has(row, column + j)) add_unless_zero(gradient.at(row, column + j), terms.at[j]);
    }
}

template <class Sum>
KB_INLINE Pair<Sum>& held_sum(Slot slot, int square, int r, int c) {
    return reinterpret_cast<Pair<Sum>*>(workspace(slot.start))[(4 * square + 2 * r + c) * 32 + own_lane()];
}

// Adds what the slot holds to its matrix, and starts on the next.
template <class Sum, class Gradient>
KB_NOINLINE void hold_sums(Slot slot, Matrix<Gradient> next) {
    __syncthreads();
    Matrix<Gradient> last = slot.key<Gradient>();
    int across = squares_in(int(last.columns));
    for (int square = rank_in_block() / 32; square < squares_in(int(last.rows)) * across; square += threads_in_block() / 32) {
        Square<Sum> sums;
        KB_EACH(r, 2) KB_EACH(c, 2) sums.at[r][c] = held_sum<Sum>(slot, square, r, c), held_sum<Sum>(slot, square, r, c) = {};
        add_square(last, square / across * 16, square % across * 16, sums);
    }
    __syncthreads();
    if (rank_in_block() == 0) slot.key<Gradient>() = next;
    __syncthreads();
}

template <class Sum, class Gradient, uint... place>
KB_INLINE void flush_layer() { hold_sums<Sum, Gradient>({place...}, {}); }

// The warps share out the product of the two panels' transposes, of R and C squares across, over all the threads' rows.
template <class Sum, class T, int R, int C, class Gradient>
KB_INLINE void add_panels(Slot slot, const Matrix<Gradient>& gradient, int top, int left) {
    constexpr int high = R % 2 == 0 && R * C >= 8 ? 2 : 1, wide = C % 2 == 0 && R * C / high >= 8 ? 2 : 1;
#pragma unroll 1
    for (int piece = rank_in_block() / 32; piece < R / high * C / wide; piece += threads_in_block() / 32) {
        int down = piece / (C / wide) * high, across = piece % (C / wide) * wide;
        Square<Sum> sums[high][wide] = {};
#pragma unroll 2
        for (uint warp = 0; warp < threads_in_block() / 32; warp++) KB_EACH(part, 2) {
            Square<T> a[high], b[wide];
            KB_EACH(i, high) a[i] = load_square<T, true, false>(staged_row(0, 32 * warp + 16 * part) + 16 * (down + i) * sizeof(T), panel_pitch);
            KB_EACH(j, wide) b[j] = load_square<T, true, true>(staged_row(1, 32 * warp + 16 * part) + 16 * (across + j) * sizeof(T), panel_pitch);
            KB_EACH(i, high) KB_EACH(j, wide) multiply_squares(sums[i][j], a[i], b[j]);
        }
        KB_EACH(i, high) KB_EACH(j, wide) {
            int row = top / 16 + down + i, column = left / 16 + across + j;
            if (!slot.exists()) add_square(gradient, 16 * row, 16 * column, sums[i][j]);
            else KB_EACH(r, 2) KB_EACH(c, 2) {
                Pair<Sum>& total = held_sum<Sum>(slot, row * squares_in(int(gradient.columns)) + column, r, c);
                total = Pair<Sum>::of(total[0] + sums[i][j].at[r][c][0], total[1] + sums[i][j].at[r][c][1]);
            }
        }
    }
}

template <class = void>
KB_NOINLINE void clear_staged_rows() {
    KB_EACH(panel, 2) KB_EACH(piece, 8) move<Write, 4, true>(reinterpret_cast<uint*>(staged_row(panel, rank_in_block())) + 4 * piece, Array<uint, 4>{});
}

template <class Sum, int part = 0, class Gradient, class T, int M, int K>
KB_INLINE void add_products(bool is_own, Slot slot, const Matrix<Gradient>& gradient, const Fragments<T, M>& a, const Fragments<T, K>& b) {
    constexpr int down = part / panels_in<T>(K), across = part % panels_in<T>(K);
    __syncwarp();
    if constexpr (across == 0) stage_part(0, a, down);
    stage_part(1, b, across);
    __syncwarp();
    if (!is_own) clear_staged_rows();
    __syncthreads();
    add_panels<Sum, T, squares_in(part_in<T>(down, M)), squares_in(part_in<T>(across, K))>(slot, gradient, down * panel_side<T>, across * panel_side<T>);
    __syncthreads();
    if constexpr (part + 1 < panels_in<T>(M) * panels_in<T>(K)) add_products<Sum, part + 1>(is_own, slot, gradient, a, b);
}

template <class Sum, bool is_fixed, uint... place, class Gradient, class T, int M, int K>
KB_INLINE void add_to_layer(bool is_active, const Matrix<Gradient>& own, const Fragments<T, M>& a, const Fragments<T, K>& b) {
    constexpr Slot slot{place...};
    static_assert(slot.end - slot.start == squares_in(M) * squares_in(K) * 256 * sizeof(Sum));
    each_matrix<is_fixed>(is_active, own, slot, [&](Matrix<Gradient> gradient, bool is_own) {
        if (!gradient.first) return;
        gradient.rows = M, gradient.columns = K;
        if (slot.exists() && slot.key<Gradient>().first != gradient.first) hold_sums<Sum>(slot, gradient);
        add_products<Sum>(is_own, slot, gradient, a, b);
    });
}

// The block sums a bias's gradient at that offset, if it is the same for all threads.
template <bool is_fixed, uint offset, class Gradient, class T, int N>
KB_INLINE void add_to_bias(bool is_active, const Matrix<Gradient>& own, const Fragments<T, N>& terms) {
    each_vector<is_fixed>(is_active, own.first, [&](char* first, uint lanes) {
        KB_EACH(group, (N + 31) / 32) {
            T sums[8] = {};
            KB_EACH(r, 4) KB_EACH(i, 8) {
                if (32 * group + i / 2 * 8 < N && lanes >> (8 * r + own_row()) & 1) sums[i] += terms.block(r, 4 * group + i / 2)[i % 2];
            }
            // Each step halves the sums that a lane has, until it is left with the one that its row numbers.
            KB_EACH(step, 3) KB_EACH(i, 4 >> step) {
                bool is_upper = own_lane() & 16 >> step;
                T kept = is_upper ? sums[i + (4 >> step)] : sums[i], given = is_upper ? sums[i] : sums[i + (4 >> step)];
                sums[i] = kept + in_lane(given, own_lane() ^ 16 >> step);
            }
            int column = 32 * group + own_row() / 2 * 8 + own_column() + own_row() % 2;
            char* place = is_fixed ? workspace(offset + column * sizeof(Gradient)) : first + column * own.column_stride;
            if (column < N) atomic<Add>(reinterpret_cast<Gradient*>(place), Gradient(sums[0]));
        }
    });
}

template <int N, uint offset, class Gradient>
KB_INLINE void flush_bias(const Matrix<Gradient>& gradient) {
    __syncthreads();
    for (uint column = rank_in_block(); column < N; column += threads_in_block())
        add_unless_zero(gradient.at(0, column), reinterpret_cast<Gradient*>(workspace(offset))[column]);
}

}  // namespace kb
