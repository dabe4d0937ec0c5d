// Finds races on groupshared memory, in checked builds for the CPU.
//
// Two accesses to a byte race if different threads make them, one is a plain write or only one is atomic, and neither
// a barrier nor a chain of wave syncs lies between them.
#pragma once

#include "checks.h"
#include <kbuild/cpu/waves.h>

namespace kb {

enum class Access { read, write, atomic };

struct PastAccess {
    uint64 time;  // 0 for never
    uint rank;
    int site;
};

// For each kind of access: the latest, and an earlier one by another thread, in another warp if there was one.
struct ByteHistory {
    PastAccess latest[3], earlier[3];
};

struct Races {
    uint64 size;  // of the groupshared memory
    uint64 now, last_barrier;
    // A thread has synchronised with all that a lane of its warp did before this time.
    uint64 seen[max_block_threads][32];

    ByteHistory* bytes() { return reinterpret_cast<ByteHistory*>(this + 1); }

    bool is_unordered(const PastAccess& past, uint rank) const {
        if (past.time < last_barrier || past.rank == rank) return false;
        return past.rank / 32 != rank / 32 || past.time >= seen[rank][past.rank % 32];
    }
};

inline Races* new_races(uint64 size) {
    auto* races = static_cast<Races*>(__builtin_calloc(1, sizeof(Races) + size * sizeof(ByteHistory)));
    if (races) races->size = size;
    return races;
}

inline void order_block(const Thread& thread) { thread.races->last_barrier = ++thread.races->now; }

inline void order_lanes(const Thread& thread, Waiting threads, const uint* masks) {
    Races& races = *thread.races;
    races.now++;
    threads.each_group(masks, [&](uint warp, uint group) {
        for (uint source = 0; source < 32; source++) {
            uint64 seen = group >> source & 1 ? races.now : 0;
            each_lane(group, [&](uint lane) { seen = max(seen, races.seen[warp + lane][source]); });
            each_lane(group, [&](uint lane) { races.seen[warp + lane][source] = seen; });
        }
    });
}

inline void report_race(const Thread& thread, int site, uint64 offset, const PastAccess& other) {
    if (!report(thread.fault, Fault::race, site, offset, thread.races->size, thread.block_index, thread.index)) return;
    Dim3 size = thread.block_size;
    thread.fault->other_thread = {other.rank % size.x, other.rank / size.x % size.y, other.rank / size.x / size.y};
    thread.fault->other_site = other.site;
}

inline void check_byte(const Thread& thread, int site, Access access, uint64 offset) {
    Races& races = *thread.races;
    ByteHistory& history = races.bytes()[offset];
    for (int kind = 0; kind < 3; kind++) {
        if (Access(kind) == access && access != Access::write) continue;
        if (races.is_unordered(history.latest[kind], thread.rank))
            report_race(thread, site, offset, history.latest[kind]);
        else if (races.is_unordered(history.earlier[kind], thread.rank))
            report_race(thread, site, offset, history.earlier[kind]);
    }
    PastAccess &latest = history.latest[int(access)], &earlier = history.earlier[int(access)];
    bool earlier_is_of_another_warp = earlier.time >= races.last_barrier && earlier.rank / 32 != thread.rank / 32;
    if (latest.rank != thread.rank && !earlier_is_of_another_warp) earlier = latest;
    latest = {races.now, thread.rank, site};
}

template <class T>
void check_race(const Thread& thread, int site, Access access, const T* address) {
    uint64 start = reinterpret_cast<uint64>(address) - reinterpret_cast<uint64>(thread.shared);
    for (uint64 offset = start; offset < thread.races->size && offset - start < sizeof(T); offset++)
        check_byte(thread, site, access, offset);
}

}  // namespace kb
