// What a compiled kernel asks of the emulated GPU. Includes nothing, since every kernel's file includes it.
#pragma once

namespace emulator {

using Bits = unsigned long long;

struct Dim3 {
    unsigned x, y, z;
};

struct Registers {
    Dim3 thread_index, block_index, block_size, grid_size;
    unsigned lane, dynamic_shared_bytes;
};

// These are the running thread's.
extern Registers& registers;

enum class WarpOp { sync, shuffle, ballot, all, match_any, match_all, active_mask };

// Waits for the lanes of `mask`. Only a shuffle has a `source`.
Bits warp_op(WarpOp op, unsigned mask, Bits value = 0, unsigned source = 0);
void barrier();
void fence();

enum class Access { read, read_only, write, atomic };

// Ends the launch unless a GPU allows this access, and no other thread's races with it.
void check_access(Access access, const void* address, unsigned long size, unsigned long alignment);
void check_prefetch(Bits address, unsigned size);
void* allocate_shared(unsigned long size, unsigned long alignment);
extern unsigned char* const dynamic_shared;
void* shared_at(unsigned address);  // by its low bits, as PTX gives it

unsigned short to_half(double value);
unsigned short to_bfloat16(float value);
unsigned char to_e4m3(float value);
float from_half(unsigned short bits);

struct Kernel {
    const char* symbol;  // null ends a list
    int most_threads;
    void (*function)();
    void (*call)(void (*function)(), void** parameters);
    const unsigned long* parameter_sizes;  // zero ends them
    const char *image, *image_end;  // of its library, which holds its constants
};

}  // namespace emulator
