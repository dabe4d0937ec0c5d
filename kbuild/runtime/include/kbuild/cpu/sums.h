// Atomic adds of plain CPU code whose result is unused. Each passes what it lost to rounding on to the next.
#pragma once

#include <kbuild/common/atomic.h>
#include <kbuild/cpu/blocks.h>

namespace kb {

// One worker's, by address. It never forgets one, so results do not depend on where tensors lie.
class Remainders {
  public:
    ~Remainders() { __builtin_free(entries_); }

    // Null if there is no memory for it.
    double* of(const void* address) {
        if (2 * count_ >= capacity_ && !grow()) return nullptr;
        Entry& entry = find(address);
        count_ += !entry.address;
        entry.address = address;
        return &entry.remainder;
    }

  private:
    struct Entry {
        const void* address;
        double remainder;
    };

    Entry& find(const void* address) {
        uint64 slot = reinterpret_cast<uint64>(address) * 0x9E3779B97F4A7C15 >> 24;
        for (;; slot++)
            if (Entry& entry = entries_[slot & (capacity_ - 1)]; entry.address == address || !entry.address) return entry;
    }

    bool grow() {
        Entry* old = entries_;
        uint64 old_capacity = capacity_, capacity = capacity_ ? 4 * capacity_ : 64;
        void* memory = __builtin_calloc(capacity, sizeof(Entry));
        if (!memory) return false;
        entries_ = static_cast<Entry*>(memory), capacity_ = capacity;
        for (uint64 slot = 0; slot < old_capacity; slot++)
            if (old[slot].address) find(old[slot].address) = old[slot];
        __builtin_free(old);
        return true;
    }

    Entry* entries_ = nullptr;
    uint64 count_ = 0, capacity_ = 0;
};

template <class T>
KB_NOINLINE void add_small_term(Remainders& remainders, T* address, T term, T sum) {
    double* remainder = remainders.of(address);
    if (!remainder) return void(atomic<Add>(address, term));
    // One that is more than the sum's last digits is from before the element was overwritten.
    if (sum + T(*remainder) / 8 == sum) term += T(*remainder);
    T before = atomic<Add>(address, term);
    *remainder = lost_in(Add::of(before, term), before, term);
}

template <class T>
KB_INLINE void add_to_sum(const Thread& thread, T* address, T term) {
    T sum = bit_cast<T>(peek(reinterpret_cast<Bits<T>*>(address)));
    if (term != 0 && abs(term) * 64 < abs(sum)) add_small_term(*thread.remainders, address, term, sum);
    else atomic<Add>(address, term);
}

}  // namespace kb
