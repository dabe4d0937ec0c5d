template <int Times, class T>
__device__ T repeated(T value) { return value * Times; }

__device__ inline float3 swapped(float3 v) { return make_float3(v.z, v.y, v.x); }
