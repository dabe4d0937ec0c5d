// A function of scalars, applied to tiles element by element.
#pragma once

#include <kbuild/common/scalar.h>

namespace kb {

template <class T> KB_INLINE T element(T scalar, int) { return scalar; }
template <class T, int N> KB_INLINE T element(const Array<T, N>& tile, int index) { return tile.at[index]; }

template <class Function, class T, int N, class... Operands>
KB_INLINE Array<T, N> map(Function function, Array<T, N> result, const Operands&... operands) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = 0; i < N; i++) result.at[i] = function(element(operands, i)...);
    return result;
}

}  // namespace kb
