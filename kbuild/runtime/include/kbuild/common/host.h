// What generated host code tells the runtime, and what it may ask of it. Includes neither Python nor torch.
#pragma once

#include <kbuild/common/abi.h>

struct _object;  // PyObject

// Hidden, so that two extensions in one process never see each other's names.
#pragma GCC visibility push(hidden)

namespace kb::host {

// DLPack's type code, with the width in bits in the high byte.
enum class DType : uint16 {
    none = 0,
    int8 = 0x0800, int16 = 0x1000, int32 = 0x2000, int64 = 0x4000,
    uint8 = 0x0801, uint16 = 0x1001, uint32 = 0x2001, uint64 = 0x4001,
    float16 = 0x1002, float32 = 0x2002, float64 = 0x4002,
    bfloat16 = 0x1004,
    float8_e4m3fn = 0x080A, float8_e5m2 = 0x080C,
    boolean = 0x0806,
};

struct Field;

// How a value passes between Python and memory.
struct Type {
    enum Form : uint8 { scalar, address, tensor, diff_tensor, sequence, record, optional, tensor_or_number };
    const char* name;
    Form form;
    DType dtype;  // of a scalar
    int size;
    int count;  // of members; of an address, the bytes that it must be a multiple of
    const Field* fields;  // a sequence has one, for all of its members; the last two forms have a flag as their second
};

struct Field {
    const char* name;
    const Type* type;
    int offset;
};

enum Use : uint16 {
    reads = 1,
    writes = 2,
    measures = 4,  // asks for a size, a stride or the rank
    any_rank = 8,  // asks for the rank, so any of its subscript counts may be the one that runs
    escapes = 16,  // reaches past the elements that it subscripts
    contiguous = 32,  // and does that without asking for strides
    gradient = 64,  // of the tensor before it
    required = 128,  // a gradient that hand-written code uses, unaware that the caller may have given none
    stores = 256,  // writes with no atomic operation
    sums = 512,  // many of a plain function's positions are meant to add to each slice
};

// One tensor among a function's parameters, and what the function does with it.
struct TensorParameter {
    const char* path;
    int offset;  // of its View among the arguments
    DType dtype;
    uint8 lanes;  // of a vector element; 0 for a scalar
    uint16 use;
    uint8 subscripts;  // bit n: it is used with n subscripts
    uint8 narrowed_sizes, narrowed_strides;  // bit d: dimension d's is cut to 32 bits
    int8 slice_rank;  // how many dimensions one position of a plain function sees; -1 for all
};

struct Signature {
    const Type* parameters;  // a record that has the function's name
    int tensor_count;
    const TensorParameter* tensors;  // in the order of their offsets
    // Of a plain function. Its Views are slices, and its kernel's last parameter is a Positions.
    int leading_dimensions;  // that one launch walks; 0 for any other function
    int kernel_tensor_count;
    int seed;  // the tensor that stands for its `Random`, or -1
};

struct LoadedKernel {
    int device;
    void *context, *function;  // the device's primary context, and the kernel's CUfunction there
    void* handle;  // its CUkernel, which belongs to no context
    void* site_texts;
    int resident_threads;  // on the whole device at once
    int most_threads;  // in a block
    int most_shared_bytes;  // of dynamic memory, if it may want more than the default
};

constexpr int loaded_kernel_slots = 8;

struct Extent {
    int64 x, y, z;
};

// A size or a condition that the compiler has stated in terms of a launch.
using LaunchTerm = int64 (*)(Extent grid, Extent block, const void* arguments);

// What the sizes and the extents say of a launch. Only one that is not unproved may run a variant. One that is not
// proved is looked into by the glue, which raises if some thread is sure to go wrong.
enum Verdict { unproved, doubtful, proved };

// A kernel on one back end.
struct Target {
    const char* absence;  // why it cannot run there, or null
    LaunchTerm verdict;  // null if bounds are not checked
    int inquiry;  // its number in the kernel's `checks`
    mutable int cleared_doubts = 0;
};

// The order of a kernel's atomic operations may change its result, unless the launch is safe.
struct Hazard {
    const char* reason;  // null ends a list
    int offset;  // of the View that they act on, which may be absent; -1 if it is no known one
    LaunchTerm is_safe;
    int scalar_size, element_size;  // zeros unless the kernel only adds floats to the View
};

struct Bare;
struct Kernel;
struct Variant;

// What an operator launches in place of a `.bwd`: it leaves alone, or writes, gradients that `.bwd` clears or adds to.
struct Shortcut {
    const Kernel* kernel;
    LaunchTerm suits;
    const LaunchTerm* covers;  // for each tensor, whether the launch writes all of it; or null
    // The same kernel with further tensors, to which it adds the gradients that are to be summed; or null.
    const Kernel* summing;
    const int* summed;  // for each further tensor, its gradient's index
};

struct Kernel {
    Signature signature;
    bool loops;  // so even one thread may take long
    const Hazard* hazards;  // or null
    const Shortcut* shortcut;  // or null
    Target cpu;
    CpuKernel* cpu_code;
    Target cuda;
    const char* fatbin;
    const char* cuda_symbol;
    LoadedKernel* loaded;  // a cache of `loaded_kernel_slots`, by device
    const Variant* variants;  // or null
    const Bare* bare;  // null unless it is hand-written
    const char* checks;  // JSON for the glue, or null
    bool waits;  // for each launch on CUDA, as a checked build does
    bool slides;  // its grid may pass the limits in y and z
    int shared_bytes;  // of dynamic shared memory; 0 unless its groupshared variables pass 48 KiB
    const Variant* fold;  // null unless each thread can add to replicas of its own; the kernel that then sums those
};

// The part of such a grid that one launch runs.
struct Window {
    Dim3 first, grid;
};

struct Batch;
struct Bundle;

constexpr int cpu_device = -1, no_device = -2;  // others are CUDA's ordinals

// One call from Python. Once it has failed, a Python exception is set, and host code must return.
struct Call {
    const Signature* signature;
    _object** tensors;  // by `View::slot`, less one; null for an absent gradient
    _object* allocated;  // a list, for the slots after those
    int device;
    bool failed;
    uint64 requiring_grad;  // for each of its tensors that does, the bit of its slot modulo 64
    _object** record;  // if not null, where a launch leaves its Record
    bool dry_run;  // outputs get only their shapes, and nothing runs
    _object* widened;  // the glue's list of float64 copies of float32 gradients, or null
    Batch* batch;  // null unless it is of a plain function
    Bundle* bundle;  // if not null, where `foreach` collects launches
    uint64 ordered;  // the hazards of the launch at hand, by their bits, whose sums are to get a fixed order
};

struct Function {
    Signature signature;
    const Type* result;  // null for none
    void (*run)(Call& call, const void* arguments, void* result);
    const Kernel* kernel;  // one that it launches, if any: its back ends choose the device when no tensor does
    bool is_operator;  // a manifest's entry point
};

// Each list ends with null, and is in the order of the description's.
struct Exports {
    const char* description;  // JSON, for the glue
    const Kernel* const* kernels;
    const Function* const* functions;
    const Kernel* const* all_kernels;  // with those that only functions launch
};

extern const Exports exports;

struct Shape {
    int rank;
    int64 size[max_rank + 1];  // one more than works, so that a vector's length fits and the excess can be reported
};

enum NumberKind { integer, natural, real, truth };

struct Number {
    NumberKind kind;
    int64 as_integer;
    double as_real;
};

template <class T>
const T& argument(const void* arguments, int offset) {
    return *reinterpret_cast<const T*>(static_cast<const char*>(arguments) + offset);
}

void launch(Call& call, const Kernel& kernel, Extent grid, Extent block, const void* arguments);
// For a plain function, these give a slice of the new tensor, unless all positions are to share it.
View allocate(Call& call, DType dtype, bool zeroed, const Shape& shape, bool is_shared = false);
View allocate_like(Call& call, DType dtype, bool zeroed, const View& model, bool is_shared = false);
void zero_fill(Call& call, const View& allocated);
// Fails the call with `message`, whose each `{}` stands for a number, and each `{shape}` for a rank and all sizes.
void unmet(Call& call, const char* message, int count, const Number* numbers);

}  // namespace kb::host

#pragma GCC visibility pop
