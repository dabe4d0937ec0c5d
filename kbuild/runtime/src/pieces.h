// Cuts a plain function's positions into launches. Nearly always one is enough.
#pragma once

#include "runtime.h"

#include "choose.h"

#include <alloca.h>

namespace kb::host {

// The size that a kernel divides by where all of its positions are in one row. Any multiple of a vector would do.
constexpr uint endless_row = 1 << 30;

// Leading dimensions that every tensor steps through evenly, as one.
struct Dimension {
    int64 size;
    int64 chunk;  // of it that one launch takes
    int64 start;  // of the launch at hand
    int64* strides;  // in bytes, for each tensor; then that of the positions' numbers
};

class Pieces {
  public:
    static size_t size_for(const Batch& batch, const Signature& kernel) {
        return (batch.ordered + spare) * (sizeof(Dimension) + (kernel.tensor_count + 1) * sizeof(int64)) +
               kernel.parameters->size;
    }

    Pieces(const Batch& batch, const Signature& kernel, const void* slices, void* memory)
        : batch(batch), kernel(kernel), slices(slices), dimensions(static_cast<Dimension*>(memory)) {
        auto strides = reinterpret_cast<int64*>(dimensions + batch.ordered + spare);
        for (int at = 0; at < batch.ordered + spare; at++, strides += kernel.tensor_count + 1)
            dimensions[at] = {1, 1, 0, strides};
        arguments = static_cast<char*>(memcpy(strides, slices, kernel.parameters->size));
        merge();
        if (count > 1) tile_transposes();
        choose_chunks();
    }

    // Fills in `arguments` for the launch at hand, and returns the number of its positions.
    uint prepare() {
        const Type& record = *kernel.parameters;
        auto& positions = *reinterpret_cast<Positions*>(arguments + record.fields[record.count - 1].offset);
        const int launched = kernel.leading_dimensions, numbers = kernel.tensor_count;
        positions = {{}, 1};
        for (int at = 0; at < count; at++) positions.first += dimensions[at].start * dimensions[at].strides[numbers];
        for (int at = 0; at < launched; at++) {
            const Dimension* dimension = at < count ? &dimensions[at] : nullptr;
            uint size = dimension ? uint(min(dimension->chunk, dimension->size - dimension->start)) : 1;
            positions.sizes[launched - 1 - at] = size;
            positions.steps[launched - 1 - at] = dimension ? dimension->strides[numbers] : 0;
            positions.count *= size;
        }
        for (int index = 0; index < kernel.tensor_count; index++)
            if (kernel.tensors[index].slice_rank >= 0) expand(index, positions);
        if (positions.sizes[launched - 1] == positions.count) positions.sizes[launched - 1] = endless_row;
        for (int at = 0; at < launched; at++) {
            Reciprocal reciprocal = reciprocal_of(positions.sizes[at]);
            positions.multipliers[at] = reciprocal.multiplier;
            positions.shifts[at] = reciprocal.shift;
        }
        return positions.count;
    }

    bool advance() {
        for (int at = 0; at < count; at++) {
            if ((dimensions[at].start += dimensions[at].chunk) < dimensions[at].size) return true;
            dimensions[at].start = 0;
        }
        return false;
    }

    char* arguments;

  private:
    static constexpr int spare = 2;  // dimensions, for one that is split and for a batch that has none
    static constexpr int64 line_bytes = 128, narrowest_tile = 8;

    const Batch& batch;
    const Signature& kernel;
    const void* slices;
    Dimension* dimensions;  // the innermost first
    int count = 0;

    const View& slice(int index) const { return argument<View>(slices, kernel.tensors[index].offset); }

    // Null for a tensor that is shared, absent, or there only for its shape.
    const Leading* leading(int index) const {
        return kernel.tensors[index].slice_rank >= 0 && slice(index).data ? &batch.leading(slice(index).slot) : nullptr;
    }

    int64 slice_bytes(int index) const { return item_size(kernel.tensors[index].dtype) * element_count(slice(index)); }

    // Positions are numbered in row-major order, but for the dimensions along which each has a seed of its own.
    int64 step_of_numbers(int dimension) const {
        const Leading* seed = kernel.seed < 0 ? nullptr : leading(kernel.seed);
        int64 step = seed && seed->size_at(dimension) == 1;
        for (int inner = 0; step && inner < dimension; inner++) step *= seed->size_at(inner) == 1 ? batch.size[inner] : 1;
        return step;
    }

    void merge() {
        for (int at = 0; at < max(batch.ordered, 1); at++) {
            Dimension& next = dimensions[count];
            int dimension = batch.ordered ? batch.order[at] : max_batch_rank;
            next.size = batch.ordered ? batch.size[dimension] : 1;
            for (int index = 0; index < kernel.tensor_count; index++) {
                const Leading* own = leading(index);
                next.strides[index] = own ? own->stride_at(dimension) * item_size(own->whole.dtype) : 0;
            }
            next.strides[kernel.tensor_count] = batch.ordered ? step_of_numbers(dimension) : 0;
            bool follows = count;
            for (int index = 0; follows && index <= kernel.tensor_count; index++)
                follows = next.strides[index] == dimensions[count - 1].strides[index] * dimensions[count - 1].size;
            if (follows) dimensions[count - 1].size *= next.size;
            else count++;
        }
    }

    void move(int from, int to) {
        Dimension moved = dimensions[from];
        for (; from > to; from--) dimensions[from] = dimensions[from - 1];
        dimensions[to] = moved;
    }

    // Where a tensor is dense along an outer dimension, neighbouring threads take short rows down that one. Between
    // them they then use every byte of the lines that they fetch.
    void tile_transposes() {
        int across = 0;
        int64 narrowest = line_bytes;
        for (int index = 0; index < kernel.tensor_count; index++) {
            int64 bytes = leading(index) ? slice_bytes(index) : line_bytes;
            narrowest = min(narrowest, bytes);
            for (int at = 1; at < count && bytes < line_bytes && dimensions[0].strides[index] >= line_bytes; at++)
                if (dimensions[at].strides[index] == bytes) across = at;
        }
        if (!across || kernel.leading_dimensions < 3) return;
        int64 width = 1 << (31 - __builtin_clz(uint(line_bytes / max<int64>(narrowest, 1))));
        while (dimensions[0].size % width) width /= 2;
        move(across, 1);
        if (width < narrowest_tile || width == dimensions[0].size) return;
        Dimension& tiles = dimensions[count++];
        tiles.size = dimensions[0].size / width;
        for (int index = 0; index <= kernel.tensor_count; index++) tiles.strides[index] = dimensions[0].strides[index] * width;
        dimensions[0].size = width;
        move(count - 1, 2);
    }

    // A launch takes the innermost dimension and the largest of the others, as far as 32-bit offsets reach.
    void choose_chunks() {
        const int launched = min(count, kernel.leading_dimensions);
        for (int at = launched; at < count; at++) {
            int smallest = 1;
            for (int other = 2; other < launched; other++)
                if (dimensions[other].size < dimensions[smallest].size) smallest = other;
            if (smallest >= launched || dimensions[at].size <= dimensions[smallest].size) continue;
            Dimension outer = dimensions[at];
            dimensions[at] = dimensions[smallest];
            dimensions[smallest] = outer;
        }
        constexpr int64 grain = 1024;  // keeps each launch's addresses aligned
        int64 room = endless_row;
        for (int index = 0; batch.positions > grain && index < kernel.tensor_count; index++)
            if (dimensions[0].strides[index]) room = min(room, most_tensor_bytes / max<int64>(slice_bytes(index), 1));
        room = max(room / grain * grain, grain);
        for (int at = 0; at < launched; at++) {
            dimensions[at].chunk = min(dimensions[at].size, room);
            if (at + 1 < launched) room /= dimensions[at].chunk;
        }
    }

    void expand(int index, const Positions& positions) {
        const int launched = kernel.leading_dimensions;
        const View& from = slice(index);
        View& view = view_at(arguments, kernel.tensors[index].offset);
        view.data = from.data;
        view.rank = launched + from.rank;
        for (int at = 0; at < count; at++) view.data += dimensions[at].start * dimensions[at].strides[index];
        for (int at = 0; at < launched; at++) {
            int64 size = view.size[launched - 1 - at] = positions.sizes[launched - 1 - at];
            view.stride[launched - 1 - at] = size > 1 || !at ? dimensions[at].strides[index] : 0;
        }
        for (int dimension = launched; dimension < max_rank; dimension++) {
            view.size[dimension] = from.size[dimension - launched];
            view.stride[dimension] = from.stride[dimension - launched];
        }
        // A gradient's replicas are a dimension before the batch's own.
        const Leading* own = leading(index);
        if (own && own->rank > batch.rank && !view.stride[launched - 1]) {
            view.size[launched - 1] = own->size_at(batch.rank);
            view.stride[launched - 1] = own->stride_at(batch.rank) * item_size(own->whole.dtype);
        }
    }
};

}  // namespace kb::host
