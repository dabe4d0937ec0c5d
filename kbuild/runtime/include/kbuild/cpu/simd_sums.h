// One worker's adds to a tensor that the kernel does nothing else with, such as a gradient.
//
// The worker adds into a private window, with no atomics. An add that misses the window goes to the tensor, under a
// lock for that stripe of it. Once misses have cost about as much as moving the window would, it is emptied into the
// tensor and moved to where they fall. A worker that runs alone has the tensor itself for its window.
//
// A long run of adds to one element would lose digits. So once there have been many more adds than there are elements,
// one add in so many moves the sums that it has just changed into totals of a wider type.
#pragma once

#include <kbuild/cpu/simd_arithmetic.h>
#include <kbuild/cpu/simd_launch.h>
#include <kbuild/cpu/simd_rows.h>

extern "C" int sched_yield() noexcept;

namespace kb::simd {

struct alignas(64) StripeLock {
    int taken;
};

constexpr uint stripe_length = 1024, stripe_locks = 512;
inline StripeLock locks[stripe_locks];

namespace {

// Holds at most one lock at a time, and keeps it for as long as the offsets stay in its stripe.
class StripeHolder {
  public:
    explicit StripeHolder(const void* tensor) : salt_(uint(reinterpret_cast<uint64>(tensor) / 4096)) {}
    ~StripeHolder() { release(); }

    KB_INLINE void hold(uint offset) {
        StripeLock* wanted = &locks[(offset / stripe_length + salt_) % stripe_locks];
        if (wanted == held_) return;
        release();
        held_ = wanted;
        for (uint tries = 1; __atomic_exchange_n(&wanted->taken, 1, __ATOMIC_ACQUIRE); tries++) {
            if (tries % 64) pause();
            else sched_yield();
        }
    }

  private:
    KB_INLINE void release() {
        if (held_) __atomic_store_n(&held_->taken, 0, __ATOMIC_RELEASE);
    }

    uint salt_;
    StripeLock* held_ = nullptr;
};

template <class T> struct Wider { using Type = T; };
template <> struct Wider<float> { using Type = double; };
template <> struct Wider<double> { using Type = long double; };

template <class T>
struct Sums {
    using V = Vector<T>;
    using Total = typename Wider<T>::Type;
    static constexpr uint largest_table = 2048, moving_window = 1 << 17, largest_window = 1 << 22;
    // Periods are primes, so that elements which take turns at one counter all get theirs.
    static constexpr uint counters = 64, period = 127, scattered_period = 31;  // several lanes may add to one element

    T* data;
    T* window = nullptr;  // has `lanes` elements to spare past `length`
    uint start = 0, length = 0;
    V* table = nullptr;  // a sum for each lane and element, for adds in which all lanes have one address
    uint span, capacity;
    int misses = 0, patience;
    bool alone;
    Total* totals = nullptr;
    int64 adds_before_totals;
    uint counts[counters] = {}, scattered_count = 0, counts_before_settling = 2 * period;

    KB_NOINLINE Sums(const CpuLaunch& launch, const Reach& reach, bool uniform, bool scattered)
        : data(reinterpret_cast<T*>(reach.tensor.data)), span(reach.scalars), alone(!launch.queue) {
        if (uniform && span && span <= largest_table) table = allocate_lanes<V>(span, true);
        if (alone) window = data, length = span;
        bool whole = scattered && span <= largest_window && span <= 16 * threads_for_each_worker(launch);
        capacity = whole ? span : kb::min(span, moving_window);
        patience = least_patience();
        adds_before_totals = 8 * int64(span);
    }

    KB_NOINLINE ~Sums() {
        for (uint offset = 0; table && offset < span; offset++)
            if (T sum = over_lanes<Add>(table[offset]); sum != 0) add_one(offset, sum);
        __builtin_free(table);
        if (!alone && window) {
            empty_window();
            __builtin_free(window);
        }
        StripeHolder holder(data);
        for (uint offset = 0; totals && offset < span; offset++) {
            if (totals[offset] == 0) continue;
            holder.hold(offset);
            data[offset] = T(data[offset] + totals[offset]);
        }
        __builtin_free(totals);
    }

    // Counts an add. Adds to one element must have one key.
    KB_INLINE bool is_due(uint key) { return is_due(counts[key % counters], period); }
    KB_INLINE bool scattered_is_due() { return is_due(scattered_count, scattered_period); }

    KB_INLINE bool is_due(uint& count, uint every) {
        if (!is_float<T> || KB_LIKELY(++count < every)) return false;
        count = 0;
        adds_before_totals -= every;
        return true;
    }

    bool has_totals() {
        if (!totals && adds_before_totals < 0) totals = static_cast<Total*>(__builtin_calloc(span, sizeof(Total)));
        return totals;
    }

    // A count stands for up to 8 adds, so each element that is in use gets about 256 before the next time.
    KB_NOINLINE void settle_table() {
        uint used = 0;
        if (!totals) totals = static_cast<Total*>(__builtin_calloc(span, sizeof(Total)));
        for (uint offset = 0; totals && offset < span; offset++) {
            if (!any(ne(table[offset], V{}))) continue;
            totals[offset] += over_lanes<Add>(table[offset]);
            table[offset] = V{};
            used++;
        }
        counts_before_settling = kb::max(32 * used, kb::max(span / 4, period));
    }

    KB_NOINLINE void settle(int32s offsets, Columns columns, int count, bools mask) {
        if (!has_totals()) return;
        each_active(mask, [&](int lane) {
            for (int column = 0; column < count; column++) {
                uint offset = offsets[lane] + columns[column];
                if (!covers(offset)) continue;
                totals[offset] += *place(offset);
                *place(offset) = 0;
            }
        });
    }

    int least_patience() const { return 4 + capacity / 4096; }
    KB_INLINE bool covers(uint offset) const { return offset - start < length; }
    KB_INLINE T* place(uint offset) const { return window + (offset - start); }

    // Returns how many vectors held anything. Zeros are left out, since a tensor's gaps may belong to another.
    KB_NOINLINE uint empty_window() {
        StripeHolder holder(data);
        uint used = 0;
        for (uint offset = start; offset < start + length + lanes; offset += lanes) {
            V sums = load_whole<V>(place(offset));
            bools nonzero = ne(sums, V{});
            if (!any(nonzero)) continue;
            if (totals) {
                each_active(nonzero, [&](int lane) { totals[offset + lane] += sums[lane]; });
            } else {
                holder.hold(offset);
                store(data, run(offset, 1), nonzero, load(data, run(offset, 1), nonzero) + sums);
            }
            store_whole(place(offset), V{});
            used++;
        }
        return used;
    }

    void move_window(uint offset) {
        misses = 0;
        if (window) {
            // It moves less and less often while that does not pay, as when the adds fall anywhere.
            patience = empty_window() < capacity / lanes / 8 ? kb::min(2 * patience, 1 << 20) : least_patience();
        } else {
            window = static_cast<T*>(__builtin_calloc(capacity + 2 * lanes, sizeof(T)));
            length = window ? capacity : 0;
        }
        start = capacity == span ? 0 : (offset - kb::min(offset, capacity / 8)) / stripe_length * stripe_length;
    }

    // Handles any offsets, in the window or not.
    KB_NOINLINE void add_slowly(int32s offsets, Columns columns, int count, bools mask, const V* values) {
        bool missed = false;
        {
            StripeHolder holder(data);
            each_active(mask, [&](int lane) {
                for (int column = 0; column < count; column++) {
                    uint offset = offsets[lane] + columns[column];
                    if (covers(offset)) {
                        *place(offset) += values[column][lane];
                        continue;
                    }
                    missed = true;
                    if (totals) {
                        totals[offset] += values[column][lane];
                    } else {
                        holder.hold(offset);
                        data[offset] += values[column][lane];
                    }
                }
            });
        }
        if (scattered_is_due()) settle(offsets, columns, count, mask);
        if (missed && !alone && ++misses >= patience) move_window(offsets[first_lane(mask)]);
    }

    KB_NOINLINE void add_one(uint offset, T value) {
        V values = splat(value);
        if (!covers(offset)) return add_slowly(splat(int(offset)), {}, 1, lane_numbers() == 0, &values);
        *place(offset) += value;
        if (is_due(offset)) settle(splat(int(offset)), {}, 1, lane_numbers() == 0);
    }

    KB_INLINE void add_adjacent(uint offset, bools mask, V values) {
        store(place(offset), run(0, 1), mask, load(place(offset), run(0, 1), mask) + values);
        if (is_due(offset / lanes)) settle(spread(run(offset, 1)), {}, 1, mask);
    }

    KB_INLINE bool covers(int32s offsets, bools mask) const { return !any(mask & (uint32s(offsets) - start >= length)); }
};

template <class V> using SumsOf = Sums<Element<V>>;

template <class T>
KB_NOINLINE void add(Sums<T>* sums, int32s offsets, bools mask, Vector<T> values) {
    if (!any(mask)) return;
    if (Run adjacent{0, 1}; runs(offsets, mask, adjacent) && sums->covers(adjacent.first))
        return sums->add_adjacent(adjacent.first, mask, values);
    if (Run same{0, 0}; runs(offsets, mask, same))
        return sums->add_one(same.first, over_lanes<Add>(select(mask, values, Vector<T>{})));
    if (!sums->covers(offsets, mask)) return sums->add_slowly(offsets, {}, 1, mask, &values);
    T* window = sums->window;
    Listed listed(offsets - int(sums->start));
    each_active(mask, [&](int lane) { window[listed.offsets[lane]] += values[lane]; });
    if (sums->scattered_is_due()) sums->settle(offsets, {}, 1, mask);
}

template <class T>
KB_INLINE void add(Sums<T>* sums, Run offsets, bools mask, Vector<T> values) {
    if (KB_LIKELY(offsets.step == 1 && sums->covers(offsets.first))) sums->add_adjacent(offsets.first, mask, values);
    else add(sums, spread(offsets), mask, values);
}

template <class T>
KB_NOINLINE void add_total(Sums<T>* sums, uint offset, Vector<T> values) {
    sums->add_one(offset, over_lanes<Add>(values));
}

// Some lane must be on.
template <bool counted, class T>
KB_INLINE void add_uniform(Sums<T>* sums, uint offset, bools mask, Vector<T> values) {
    values = select(mask, values, Vector<T>{});
    if (!KB_LIKELY(sums->table)) return add_total(sums, offset, values);
    sums->table[offset] += values;
    if (counted && is_float<T> && !KB_LIKELY(--sums->counts_before_settling)) sums->settle_table();
}

template <int Count, class T, class V = Vector<T>>
KB_NOINLINE void add_rows(Sums<T>* sums, int32s offsets, Columns columns, bools mask, V a, V b, V c = V(), V d = V()) {
    if (!KB_LIKELY(columns.adjacent() && sums->covers(offsets, mask))) {
        Rows<V> values = rows(a, b, c, d);
        return sums->add_slowly(offsets, columns, Count, mask, values.at);
    }
    T* window = sums->window;
    each_row(offsets - int(sums->start), mask, a, b, c, d, [window](int offset, const T* row) {
        using Row = Vector<T, 4>;
        Row total = Row(load_row<Count>(window + offset)) + load_whole<Row>(row);
        __builtin_memcpy(window + offset, &total, 4 * Count);
    });
    if (sums->scattered_is_due()) sums->settle(offsets, columns, Count, mask);
}

}  // namespace
}  // namespace kb::simd
