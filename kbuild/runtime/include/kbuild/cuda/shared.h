// The groupshared variables of a kernel that has more than 48 KiB of them. The host gives their size at each launch.
#pragma once

#include <kbuild/common/scalar.h>

// No variable asks for more alignment than this.
extern __shared__ __align__(32) unsigned char kb_groupshared[];

namespace kb {

template <class T, int offset>
KB_INLINE T* dynamic_shared() {
    return reinterpret_cast<T*>(kb_groupshared + offset);
}

}  // namespace kb
