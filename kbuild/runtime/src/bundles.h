// Collects the CUDA launches of `foreach` that differ only in their addresses and their number of positions.
#pragma once

#include "runtime.h"

#include "choose.h"

namespace kb::host {

// Whether two launches' arguments agree in all else. `row` is the dimension that counts their positions.
inline bool are_alike(const Type& type, const char* one, const char* other, int row) {
    if (type.form == Type::scalar || type.form == Type::address) return !memcmp(one, other, type.size);
    if (type.form == Type::tensor || type.form == Type::diff_tensor) {
        View view = *reinterpret_cast<const View*>(one);
        const View& model = *reinterpret_cast<const View*>(other);
        view.data = model.data;
        view.size[row] = model.size[row];
        return is_same_view(view, model);
    }
    for (int index = 0; index < type.count; index++) {
        Field member = member_of(type, index);
        if (!are_alike(*member.type, one + member.offset, other + member.offset, row)) return false;
    }
    return true;
}

struct Bundle {
    const Kernel* kernel;
    const Variant* variant;
    int device;
    int count = 0;
    uint blocks;
    alignas(8) char arguments[most_parameter_bytes], items[most_parameter_bytes];
    Range ranges[most_parameter_bytes / sizeof(uint64)];  // of each item's tensors

    Item& item(int index) {
        return *reinterpret_cast<Item*>(items + index * (sizeof(Item) + variant->tensor_count * sizeof(uint64)));
    }

    bool has_room_for(const Variant& chosen, int on_device, uint more_blocks, const char* given) {
        if (&chosen != variant || on_device != device || count == variant->bundle_capacity) return false;
        const Signature& signature = kernel->signature;
        const Type& record = *signature.parameters;
        for (const Field* field = record.fields; field < record.fields + record.count - 1; field++)
            if (!are_alike(*field->type, given + field->offset, arguments + field->offset, signature.leading_dimensions - 1))
                return false;
        // A later call must see what an earlier one wrote.
        const int tensors = variant->tensor_count;
        for (int index = 0; index < tensors; index++) {
            const TensorLayout& layout = variant->tensors[index];
            Range range = range_of(given, layout);
            for (int other = 0; other < tensors; other++)
                for (int earlier = 0; earlier < count && (layout.written || variant->tensors[other].written); earlier++)
                    if (range.overlaps(ranges[earlier * tensors + other])) return false;
        }
        const Positions &own = positions_in(signature, given), &model = positions_in(signature, arguments);
        bool numbered_alike = own.first == model.first && !memcmp(own.steps, model.steps, sizeof own.steps);
        return numbered_alike && uint64(blocks) + more_blocks <= max_grid.x;
    }

    void add(const Kernel& launched, const Variant& chosen, int on_device, uint more_blocks, const char* given) {
        if (!count) {
            kernel = &launched, variant = &chosen, device = on_device, blocks = 0;
            memcpy(arguments, given, launched.signature.parameters->size);
            memset(items, 0xFF, sizeof items);  // so that those not in use start past the last block
        }
        item(count) = {blocks, positions_in(launched.signature, given).count};
        auto addresses = reinterpret_cast<const char**>(&item(count) + 1);
        for (int index = 0; index < chosen.tensor_count; index++)
            addresses[index] = (ranges[count * chosen.tensor_count + index] = range_of(given, chosen.tensors[index])).first;
        blocks += more_blocks;
        count++;
    }

    static Range range_of(const char* given, const TensorLayout& layout) {
        const View& view = argument<View>(given, layout.offset);
        return {view.data, view.data + span_if_laid_out(view, layout)};
    }
};

}  // namespace kb::host
