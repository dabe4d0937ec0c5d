#include "shapes.cuh"
#include "other.cuh"
#include "copy_of_shapes.cuh"

namespace shapes = kbuild::shapes;

extern "C" __global__ void KERNEL(float* table, float* d_table, float* out) {
    float swapped = shapes::swapped(threadIdx.x), total = shapes::warp_sum(threadIdx.x), d_swapped;
    shapes::bwd::swapped(0, d_swapped, 10.0f * threadIdx.x);
    if (threadIdx.x != 0) return;
    *out++ = swapped, *out++ = d_swapped, *out++ = total;

    shapes::Disc disc{2, {1, 1}, 7}, d_disc;
    float2 point{4, 5}, d_point;
    float d_gap;
    *out++ = shapes::gap(disc, point);
    shapes::fwd::gap(disc, {1, {0, 0}, 0}, point, {5, 0}, d_gap);
    *out++ = d_gap;
    shapes::bwd::gap(disc, d_disc, point, d_point, 5);
    *out++ = d_disc.radius, *out++ = d_disc.centre.y, *out++ = d_point.x;
    shapes::bwd::gap(2, d_gap, 3, 1);
    *out++ = d_gap;
    *out++ = shapes::side({{disc, {1, {3, 4}, 8}}}, 1);

    kbuild::Array<float2, 2> by{{{2, 0}, {0, 3}}}, d_by;
    float2 v{1, 1}, d_v{1, 0};
    shapes::bwd::turn(v, d_v, by, d_by, 2, 1);
    *out++ = d_v.x, *out++ = d_by[0].x;
    shapes::turn(v, by, 2, *out++);
    *out++ = v.y;

    shapes::bwd::squared({kbuild::contiguous(table, 2, 2), {kbuild::contiguous(d_table, 2, 2)}}, 1, 1);
    *out++ = d_table[3];
    *out++ = __half2float(shapes::halved(__float2half(3)));
    shapes::Link last{nullptr, 6}, first{&last, 5};
    *out++ = shapes::second(&first);
    *out++ = shapes::max(-1) + kbuild::other::max(2);
    __half d_repeated;
    shapes::bwd::repeated(__float2half(1), d_repeated, 8192, 1);  // a sum of halves would stop at 2,048
    *out++ = __half2float(d_repeated);
}

extern "C" void LAUNCH(float* table, float* d_table, float* out) {
    KERNEL<<<1, 32>>>(table, d_table, out);
    cudaDeviceSynchronize();
}
