// Gives each expert that a layer's rows have picked a slot of the cache, and lists those that must be fetched.
// One block does it all, and thread i has the layer's expert i.
//
// An expert's score gains 1 for each decoding row that picks it, and halves as steps go by. It is kept as a priority:
// the time at which it will have fallen to 1, so that no pass has to age the others. The lowest priority is evicted.
#include "../math.cuh"

constexpr int NONE = -1;
constexpr i64 LOWEST = -(1ll << 62), HIGHEST = 1ll << 62;
constexpr u32 WHOLE_GAIN = 1 << 16;

// Where the rows of a step's decoding sequences end, and those of all. Padding follows, and picks at random.
struct RowEnds {
    u32 decodes, all;
};

DEVICE RowEnds row_ends(const LookUpParameters& given) {
    RowEnds ends = {};
    for (int i = lane_id(); i < given.num_entries; i += WARP) {
        const Entry entry = given.entries[i];
        const u32 end = entry.rows ? entry.first_row + entry.rows : 0;
        ends = {max(ends.decodes, i < given.num_decodes ? end : 0), max(ends.all, end)};
    }
    return {__reduce_max_sync(ALL_LANES, ends.decodes), __reduce_max_sync(ALL_LANES, ends.all)};
}

// All the rows of prefills count as one, so that a prompt does not push out what decoding needs.
DEVICE void count_picks(const LookUpParameters& given, RowEnds ends, u32 (&gains)[THREADS]) {
    const u32 prefill_gain = max(WHOLE_GAIN / max(ends.all - ends.decodes, 1u), 1u);
    for (u32 pick = threadIdx.x; pick < ends.all * given.experts_per_token; pick += THREADS) {
        const int expert = given.ids[pick];
        if (expert < given.first_wanted || expert >= given.end_wanted) continue;
        atomicAdd(&gains[expert], pick < ends.decodes * given.experts_per_token ? WHOLE_GAIN : prefill_gain);
    }
}

DEVICE i64 raised(i64 priority, i64 now, float gain) {
    constexpr i64 FORGOTTEN = -64ll * HALF_LIFE;
    const float score = power_of_two(float(int(max(priority - now, FORGOTTEN))) * (1.0f / HALF_LIFE)) + gain;
    return now + int(__log2f(score) * HALF_LIFE);
}

struct Victim {
    i64 priority;
    int slot;
};

// An expert holds its slot for nothing until its layer's turn. So one that must wait a whole step counts half.
DEVICE i64 priority_for_turn(const LookUpParameters& given, int expert) {
    const int ahead = expert - given.next_layers_expert, wait = ahead < 0 ? ahead + given.num_experts : ahead;
    return given.priorities[expert] - int(wait * (HALF_LIFE * reciprocal(given.num_experts)));
}

// The first to go among the thread's slots. An expert that this layer has just picked must stay.
DEVICE Victim own_victim(const LookUpParameters& given, const u32 (&gains)[THREADS]) {
    Victim victim = {HIGHEST, NONE};
#pragma unroll 4
    for (int slot = threadIdx.x; slot < given.num_slots; slot += THREADS) {
        const int owner = given.owners[slot];
        const u32 in_layer = owner - given.first_expert;
        const i64 priority = owner == NONE ? LOWEST : priority_for_turn(given, owner);
        const bool is_picked = in_layer < THREADS && gains[in_layer];
        if (!is_picked && priority < victim.priority) victim = {priority, slot};
    }
    return victim;
}

// The thread whose victim has the lowest priority, and of equals the first.
DEVICE int thread_of_lowest(i64 priority) {
    const i64 lowest = block_reduce<THREADS>(priority, HIGHEST, [](i64 a, i64 b) { return min(a, b); });
    const int own = priority == lowest ? threadIdx.x : THREADS;
    return block_reduce<THREADS>(own, THREADS, [](int a, int b) { return min(a, b); });
}

DEVICE void give_slots(const LookUpParameters& given, const u32 (&gains)[THREADS], const int* missing, int count) {
    Victim victim = own_victim(given, gains);
    for (int i = 0; i < count; ++i) {
        if (thread_of_lowest(victim.priority) != threadIdx.x) continue;
        const int evicted = given.owners[victim.slot], expert = given.first_expert + missing[i];
        if (evicted != NONE) given.slots[evicted] = NONE;
        given.slots[expert] = victim.slot, given.owners[victim.slot] = expert;
        given.fetches[1 + i] = {missing[i], victim.slot};
        if (i + 1 < count) victim = own_victim(given, gains);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) look_up_experts(const LookUpParameters given) {
    __shared__ u32 gains[THREADS];
    __shared__ int missing[THREADS], num_missing;
    take_turn();
    gains[threadIdx.x] = 0;
    if (threadIdx.x == 0) num_missing = 0;
    const u32 expert = given.first_expert + min(threadIdx.x, given.end_wanted - 1);
    const int slot = given.slots[expert];
    const i64 priority = given.priorities[expert], now = given.totals->clock + given.elapsed;
    const RowEnds ends = row_ends(given);
    __syncthreads();
    count_picks(given, ends, gains);
    __syncthreads();

    const u32 gain = gains[threadIdx.x];
    if (gain && given.is_counted) given.priorities[expert] = raised(priority, now, gain * (1.0f / WHOLE_GAIN));
    if (gain && slot == NONE) missing[atomicAdd(&num_missing, 1)] = threadIdx.x;
    const int num_picked = __syncthreads_count(gain);
    if (threadIdx.x == 0) {
        given.fetches[0] = {num_missing, NONE};
        given.totals->clock = now;
        if (given.is_counted && ends.all == ends.decodes) {
            given.totals->hits += num_picked - num_missing, given.totals->misses += num_missing;
        }
    }
    if (num_missing) give_slots(given, gains, missing, num_missing);
}
