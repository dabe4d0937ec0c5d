// The names that `__intrinsic_asm` text written for slangtorch expects. Included only where there is such text.
#pragma once

#include <math.h>
#include <stdint.h>

#include <kbuild/common/scalar.h>

#ifdef __CUDACC__
#pragma nv_diag_suppress 1444  // CUDA 13 deprecates double4 and longlong4
#endif

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using longlong = long long;
using ulonglong = unsigned long long;

namespace kb {

// A vector for which the target has no type of its own.
template <class T, int N> struct Components;
template <class T> struct Components<T, 1> { T x; };
template <class T> struct Components<T, 2> { T x, y; };
template <class T> struct Components<T, 3> { T x, y, z; };
template <class T> struct Components<T, 4> { T x, y, z, w; };

}  // namespace kb

struct TensorView {
    uint8_t* data;
    kb::int64 strides[kb::max_rank];  // in bytes
    uint32_t sizes[kb::max_rank];
    uint32_t dimensionCount;

    KB_INLINE explicit TensorView(const kb::View& view)
        : data(reinterpret_cast<uint8_t*>(view.data)), dimensionCount(view.rank) {
        for (int dimension = 0; dimension < kb::max_rank; dimension++) {
            strides[dimension] = view.stride[dimension];
            sizes[dimension] = uint32_t(view.size[dimension]);
        }
    }

    template <class T> KB_INLINE T* data_ptr() const { return reinterpret_cast<T*>(data); }

    // These take one integer for each dimension, or one vector of them. `store` takes the value last.
    template <class T, class... Index>
    KB_INLINE T* data_ptr_at(Index... index) const {
        uint8_t* address = data;
        int dimension = 0;
        ((address += step(dimension++, index)), ...);
        return reinterpret_cast<T*>(address);
    }

    template <class T, class... Index>
    KB_INLINE T& load(Index... index) const { return *data_ptr_at<T>(index...); }

    template <class T, class... Arguments>
    KB_INLINE void store(Arguments... arguments) const { store_from<T>(data, 0, arguments...); }

private:
    KB_INLINE kb::int64 step(int dimension, kb::int64 index) const { return index * strides[dimension]; }

    template <class Vector, class Index = decltype(Vector::x)>
    KB_INLINE kb::int64 step(int dimension, Vector vector) const {
        kb::int64 bytes = 0;
        for (Index index : kb::bit_cast<kb::Array<Index, sizeof(Vector) / sizeof(Index)>>(vector).at)
            bytes += step(dimension++, index);
        return bytes;
    }

    template <class T>
    KB_INLINE void store_from(uint8_t* address, int, T value) const { *reinterpret_cast<T*>(address) = value; }

    template <class T, class Index, class Next, class... Rest>
    KB_INLINE void store_from(uint8_t* address, int dimension, Index index, Next next, Rest... rest) const {
        store_from<T>(address + step(dimension, index), dimension + 1, next, rest...);
    }
};
