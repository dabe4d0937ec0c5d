// Thrust's own header, except while kbuild/torch/scalar_types.h keeps it out.
#ifndef KB_IS_HIDING_THRUST
#include_next <thrust/complex.h>
#endif
