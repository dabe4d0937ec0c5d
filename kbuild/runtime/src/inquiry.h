// Asks the glue about a launch that the host could not prove sound, once for each set of sizes.
#pragma once

#include "runtime.h"

namespace kb::host {

inline uint64 hashed(uint64 hash, const void* bytes, int count) {
    for (int at = 0; at < count; at++) hash = (hash ^ static_cast<const uint8*>(bytes)[at]) * 0x100000001B3;
    return hash;
}

// Floats and addresses are left out, since no subscript that the glue can follow depends on them.
inline uint64 hashed(uint64 hash, const Type& type, const char* value) {
    constexpr int float_code = uint8(DType::float32);
    if (type.form == Type::scalar) return uint8(type.dtype) == float_code ? hash : hashed(hash, value, type.size);
    if (type.form == Type::tensor || type.form == Type::diff_tensor) {
        for (auto view = reinterpret_cast<const View*>(value); view < reinterpret_cast<const View*>(value + type.size); view++)
            hash = hashed(hash + !view->data, view->size, sizeof view->size + sizeof view->stride);
    } else if (type.form != Type::address) {
        for (int at = 0; at < type.count; at++) {
            Field member = member_of(type, at);
            hash = hashed(hash, *member.type, value + member.offset);
        }
    }
    return hash;
}

[[gnu::cold]] inline bool inquire(const Kernel& kernel, const Target& target, Verdict verdict, Extent grid, Extent block,
                                  const void* arguments) {
    static uint64 cleared[256];
    // Where sizes change at each call, asking would cost more than the kernel, whose own checks settle the doubt.
    constexpr int most_cleared_doubts = 32;
    if (verdict == doubtful && __atomic_load_n(&target.cleared_doubts, __ATOMIC_RELAXED) >= most_cleared_doubts) return true;
    const Type& record = *kernel.signature.parameters;
    const Extent extents[] = {grid, block};
    uint64 hash = hashed(hashed(uint64(&target), extents, sizeof extents), record, static_cast<const char*>(arguments));
    uint64* slot = &cleared[hash >> 56];
    if (__atomic_load_n(slot, __ATOMIC_RELAXED) == hash) return true;
    PyObject* bytes = PyBytes_FromStringAndSize(static_cast<const char*>(arguments), record.size);
    if (!succeeded(ask(glue.faults, "inquire", "(sKi(LLL)(LLL)N)", record.name, kernel.checks, target.inquiry, grid.x,
                       grid.y, grid.z, block.x, block.y, block.z, bytes)))
        return false;
    __atomic_store_n(slot, hash, __ATOMIC_RELAXED);
    if (verdict == doubtful) __atomic_fetch_add(&target.cleared_doubts, 1, __ATOMIC_RELAXED);
    return true;
}

}  // namespace kb::host
