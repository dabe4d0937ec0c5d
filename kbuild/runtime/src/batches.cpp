// The leading dimensions of a plain function's tensors: broadcasting them, and allocating with them.
#include "runtime.h"

namespace kb::host {
namespace {

bool has_every_position(const Batch& batch, const Leading& leading) {
    for (int dimension = 0; dimension < batch.rank; dimension++)
        if (batch.size[dimension] > 1 && !leading.stride_at(dimension)) return false;
    return true;
}

// The bytes that a tensor fills, or none if it leaves gaps, where another may lie without meeting it.
struct Reach {
    const char *begin, *end;
};

Reach dense_reach(const Strided& whole) {
    int64 count = 1, last = 0;
    for (int dimension = 0; dimension < whole.rank; dimension++) {
        if (whole.stride[dimension] || !whole.size[dimension]) count *= whole.size[dimension];
        last += (whole.size[dimension] - 1) * whole.stride[dimension];
    }
    return {whole.data, whole.data + (count == last + 1 ? count * item_size(whole.dtype) : 0)};
}

// As in torch, a written tensor may be the very same as another, but two dense ones may not partly overlap.
bool check_overlap(const Call& call, const Signature& kernel, const void* arguments, int written) {
    const Batch& batch = *call.batch;
    auto slot_of = [&](int index) { return argument<View>(arguments, kernel.tensors[index].offset).slot; };
    const Leading& own = batch.leading(slot_of(written));
    Reach reach = dense_reach(own.whole);
    for (int index = 0; index < kernel.tensor_count && reach.begin < reach.end; index++) {
        int slot = slot_of(index);
        if (index == written || slot <= 0 || slot > call.signature->tensor_count) continue;
        Leading other{};  // A `uniform` view has no leading dimensions.
        if (kernel.tensors[index].slice_rank >= 0) other = batch.leading(slot);
        else if (!read_tensor(tensor_in_slot(call, slot), other.whole)) return false;
        Reach others = dense_reach(other.whole);
        if (others.begin == others.end || others.begin >= reach.end || reach.begin >= others.end) continue;
        bool is_same = reach.begin == others.begin && reach.end == others.end;
        for (int dimension = 0; dimension < batch.rank; dimension++)
            is_same &= own.stride_at(dimension) * item_size(own.whole.dtype) ==
                       other.stride_at(dimension) * item_size(other.whole.dtype);
        if (!is_same)
            return complain("partial_overlap", "(sss)", call.signature->parameters->name, kernel.tensors[written].path,
                            kernel.tensors[index].path);
    }
    return true;
}

}  // namespace

bool join_batch(Call& call, int index, const Strided& strided, bool quietly) {
    Batch& batch = *call.batch;
    const TensorParameter& parameter = call.signature->tensors[index];
    Leading& leading = batch.leading(index + 1) = {strided, strided.rank - parameter.slice_rank};
    bool fits = leading.rank >= 0 && leading.rank <= max_batch_rank;
    for (int dimension = 0; fits && dimension < leading.rank; dimension++) {
        if (dimension == batch.rank) batch.size[batch.rank++] = 1;
        int64 size = leading.size_at(dimension);
        if (batch.size[dimension] == 1) batch.size[dimension] = size;
        fits = size == 1 || size == batch.size[dimension];
    }
    if (fits || quietly) return fits;
    // The message names the tensors so far, each with the rank of its slices.
    PyObject* tensors = tuple_of(index + 1, [&](int at) {
        const TensorParameter& other = call.signature->tensors[at];
        return Py_BuildValue("(sOi)", other.path, call.tensors[at] ? call.tensors[at] : Py_None, other.slice_rank);
    });
    return complain("bad_batch", "(sN)", call.signature->parameters->name, tensors);
}

// The glue's `batches.memory_order` predicts this for fake tensors.
bool arrange_batch(Call& call) {
    Batch& batch = *call.batch;
    const Leading* model = nullptr;
    for (int index = 0; index < call.signature->tensor_count && !model && batch.rank > 1; index++) {
        bool is_batched = call.tensors[index] && call.signature->tensors[index].slice_rank >= 0;
        if (is_batched && has_every_position(batch, batch.leading(index + 1))) model = &batch.leading(index + 1);
    }
    batch.positions = 1;
    batch.ordered = 0;
    bool overflows = false, is_empty = false;
    for (int dimension = 0; dimension < batch.rank; dimension++) {
        overflows |= __builtin_mul_overflow(batch.positions, batch.size[dimension], &batch.positions);
        is_empty |= !batch.size[dimension];
        if (batch.size[dimension] == 1) continue;
        int at = batch.ordered++;
        for (; model && at && model->stride_at(batch.order[at - 1]) > model->stride_at(dimension); at--)
            batch.order[at] = batch.order[at - 1];
        batch.order[at] = uint8(dimension);
    }
    if (is_empty) batch.positions = 0;
    return !overflows || is_empty || complain("too_many_positions", "(s)", call.signature->parameters->name);
}

Span span_of(const Batch& batch, const Leading& leading) {
    Span span = 0;
    for (int dimension = 0; dimension < batch.rank; dimension++)
        span |= Span(leading.size_at(dimension) == batch.size[dimension]) << dimension;
    return span;
}

int64 positions_in(const Batch& batch, Span span) {
    int64 count = 1;
    for (int dimension = 0; dimension < batch.rank; dimension++) count *= span >> dimension & 1 ? batch.size[dimension] : 1;
    return count;
}

PyObject* new_batch_tensor(const Call& call, DType dtype, const Shape& slice, Span span, int64 replicas) {
    const Batch& batch = *call.batch;
    int64 sizes[1 + max_batch_rank + max_rank + 1], strides[sizeof sizes / sizeof *sizes];
    int leading = batch.rank + (replicas > 0);
    uint64 stride = 1;  // wraps only for a shape that torch rejects
    auto place = [&](int at, int64 size) {
        sizes[at] = size;
        strides[at] = int64(stride);
        stride *= max<int64>(size, 1);
    };
    for (int dimension = slice.rank - 1; dimension >= 0; dimension--) place(leading + dimension, slice.size[dimension]);
    // A dimension of size 1 keeps its place, and the others fill theirs in the batch's order.
    for (int dimension = 0, next = 0; dimension < batch.rank; dimension++) {
        int placed = batch.size[dimension] == 1 ? dimension : batch.order[next++];
        place(leading - 1 - placed, span >> placed & 1 ? batch.size[placed] : 1);
    }
    if (replicas) place(0, replicas);
    return new_tensor(call.signature->parameters->name, dtype, call.device, leading + slice.rank, sizes, strides);
}

bool find_shared(const Call& call, const Signature& kernel, const void* arguments, Shared& shared) {
    const Batch& batch = *call.batch;
    for (int index = 0; index < kernel.tensor_count; index++) {
        const TensorParameter& parameter = kernel.tensors[index];
        int slot = argument<View>(arguments, parameter.offset).slot;
        if (!(parameter.use & Use::writes) || slot <= 0 || batch.positions == 1) continue;
        if (parameter.slice_rank >= 0) {
            const Leading& leading = batch.leading(slot);
            const Strided& whole = leading.whole;
            bool is_given = slot <= call.signature->tensor_count;
            if (has_every_position(batch, leading) && !(is_given && may_overlap(whole.rank, whole.size, whole.stride))) {
                if (is_given && parameter.use & Use::stores && !check_overlap(call, kernel, arguments, index)) return false;
                continue;
            }
            if (parameter.use & Use::stores)
                return complain("shared_write", "(ssO)", call.signature->parameters->name, parameter.path,
                                tensor_in_slot(call, slot));
            shared.is_unforeseen |= !(parameter.use & Use::sums);
        }
        shared.tensors |= 1ull << index % 64;
    }
    return true;
}

}  // namespace kb::host
