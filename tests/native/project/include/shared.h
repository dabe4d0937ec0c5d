#pragma once
#include <stdint.h>
#include <vector_types.h>

typedef float real;

enum class Mode : uint8_t { plain, loud = 200 };

struct Base {
    int16_t small;
};

// Padding, a base, an over-aligned member, and pointers among numbers.
struct Settings : Base {
    float4 colour;
    bool flag;
    const int64_t* table;
    double weights[2][2];
    Mode mode;
    static const int unused = 3;
};

#ifdef __CUDACC__
__host__ __device__
#endif
inline void spread(Settings settings, int3 place, uint8_t byte, double* out) {
    const int pair[] = {PAIR};
    const double values[] = {
        double(settings.small), settings.colour.x, settings.colour.y, settings.colour.z, settings.colour.w,
        double(settings.flag), double(settings.table[0]), double(settings.table[1]),
        settings.weights[0][0], settings.weights[0][1], settings.weights[1][0], settings.weights[1][1],
        double(settings.mode), double(place.x), double(place.y), double(place.z), double(byte),
        double(pair[0]), double(pair[1]), N,
    };
    for (int i = 0; i < 20; i++) out[i] = values[i];
}

#ifdef __CUDACC__
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void scale(const real* x, real* y, float by, int n);
#endif
