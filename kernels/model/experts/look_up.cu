// Gives each expert that a layer's rows have picked a slot of the cache, and lists those that must be fetched.
// One block does it all, and thread i has the layer's expert i, and that of the next layer.
//
// An expert's score gains 1 for each decoding row that picks it, and halves as steps go by. It is kept as a priority:
// the time at which it will have fallen to 1, so that no pass has to age the others. The lowest priority is evicted.
//
// Slots are also emptied for guesses at the next layer's misses. That layer's look-up hands them to those that it picks.
#include "../math.cuh"

constexpr int NONE = -1;
constexpr u32 WHOLE_GAIN = 1 << 16;
constexpr u32 CLOSED = 1u << 31;  // more chunks than any guesses have
constexpr u32 THREAD_BITS = 10, LAST = ~0u >> THREAD_BITS;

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

// The time until a score has fallen to 1. Scores that have all but vanished count as equal.
DEVICE int time_left(i64 priority, i64 now) { return max(priority - now, -64ll * HALF_LIFE); }

DEVICE i64 raised(i64 priority, i64 now, float gain) {
    const float score = power_of_two(float(time_left(priority, now)) * (1.0f / HALF_LIFE)) + gain;
    return now + int(__log2f(score) * HALF_LIFE);
}

// The thread's place among the `count` lowest keys, or NONE. Keys are at most LAST, which gets no place.
DEVICE int place_among_lowest(u32 key, int count) {
    __shared__ u32 lowest[THREADS];
    lowest[threadIdx.x] = ~0u;
    __syncthreads();
    int place = NONE;
    for (int i = 0; i < count; ++i) {
        const u32 own = key << THREAD_BITS | threadIdx.x, in_warp = ~__reduce_max_sync(ALL_LANES, ~own);
        if (lane_id() == 0) atomicMin(&lowest[i], in_warp);
        __syncthreads();
        if (key != LAST && lowest[i] == own) place = i, key = LAST;
    }
    __syncthreads();  // the next call writes them again
    return place;
}

// An expert holds its slot for nothing until its layer's turn. So one that must wait a whole step counts half.
DEVICE u32 eviction_key(const LookUpParameters& given, int expert, i64 now) {
    constexpr int UNIT = 2, NOW = LAST - 32 * HALF_LIFE / UNIT;  // keys then lie between 0 and LAST for any score
    const int ahead = expert - given.next_first_expert, wait = ahead < 0 ? ahead + given.num_experts : ahead;
    const int discount = wait * (HALF_LIFE * reciprocal(given.num_experts));
    return NOW + (time_left(given.priorities[expert], now) - discount) / UNIT;
}

// This layer's guesses, whose last chunks may still be on their way.
struct Guesses {
    Fetch fetches[MAX_GUESSES];

    DEVICE bool have_slot(int slot) const {
        bool found = false;
#pragma unroll
        for (int i = 0; i < MAX_GUESSES; ++i) found |= fetches[i].slot == slot;
        return found;
    }

    DEVICE int place_of(int expert) const {
        int place = NONE;
#pragma unroll
        for (int i = 0; i < MAX_GUESSES; ++i) place = fetches[i].expert == expert ? i : place;
        return place;
    }
};

DEVICE Guesses read_guesses(const LookUpParameters& given) {
    const int count = given.own_queue ? given.own_queue->count : 0;
    Guesses guesses;
#pragma unroll
    for (int i = 0; i < MAX_GUESSES; ++i) guesses.fetches[i] = i < count ? given.own_guesses[i] : Fetch{NONE, NONE, 0};
    return guesses;
}

// What is left to fetch of a guess, once so many of all the guesses' chunks are claimed.
DEVICE Fetch rest_of(const LookUpParameters& given, int guess, u32 claimed) {
    const Fetch whole = given.own_guesses[guess];
    return {whole.expert, whole.slot, claimed - min(claimed, guess * given.expert_chunks)};
}

// The place of the thread's expert among the next layer's likeliest misses, or NONE. A row's picks come best first.
DEVICE int place_among_guesses(const LookUpParameters& given, RowEnds ends) {
    __shared__ u32 votes[THREADS];
    votes[threadIdx.x] = 0;
    __syncthreads();
    for (u32 pick = threadIdx.x; pick < ends.all * given.experts_per_token; pick += THREADS) {
        const int expert = given.next_ids[pick];  // which route.cu keeps in range, even for NaN
        if (given.slots[given.next_first_expert + expert] != NONE) continue;
        atomicAdd(&votes[expert], given.experts_per_token - pick % given.experts_per_token);
    }
    __syncthreads();
    return place_among_lowest(LAST - votes[threadIdx.x], MAX_GUESSES);
}

struct Victim {
    u32 key;
    int slot, owner;
};

// The first to go among the thread's slots. An expert that this layer has just picked must stay.
DEVICE Victim own_victim(const LookUpParameters& given, const u32 (&gains)[THREADS], const Guesses& guesses, i64 now) {
    Victim victim = {LAST, NONE, NONE};
#pragma unroll 4
    for (int slot = threadIdx.x; slot < given.num_slots; slot += THREADS) {
        const int owner = given.owners[slot];
        const u32 in_layer = owner - given.first_expert, key = owner == NONE ? 0 : eviction_key(given, owner, now);
        const bool stays = (in_layer < THREADS && gains[in_layer]) || guesses.have_slot(slot);
        if (!stays && key < victim.key) victim = {key, slot, owner};
    }
    return victim;
}

// Fills `emptied`. A thread gives up one slot at most, though two of the very lowest may now and then be its own.
DEVICE void evict(const LookUpParameters& given, Victim victim, int count, int (&emptied)[THREADS]) {
    const int place = place_among_lowest(victim.key, count);
    if (place == NONE) return;
    emptied[place] = victim.slot;
    if (victim.owner != NONE) given.slots[victim.owner] = NONE, given.owners[victim.slot] = NONE;
}

DEVICE void keep_totals(const LookUpParameters& given, RowEnds ends, i64 now, int num_picked, int num_missing) {
    given.totals->clock = now;
    if (given.is_counted && ends.all == ends.decodes) {
        given.totals->hits += num_picked - num_missing, given.totals->misses += num_missing;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) look_up_experts(const LookUpParameters given) {
    __shared__ u32 gains[THREADS], claimed, num_missing, num_unguessed;
    __shared__ int emptied[THREADS];
    take_turn();
    gains[threadIdx.x] = 0;
    if (threadIdx.x == 0) num_missing = num_unguessed = 0;
    const u32 expert = given.first_expert + min(threadIdx.x, given.end_wanted - 1);
    const int slot = given.slots[expert];
    const i64 priority = given.priorities[expert], now = given.totals->clock + given.elapsed;
    const Guesses guesses = read_guesses(given);
    const RowEnds ends = row_ends(given);
    __syncthreads();
    count_picks(given, ends, gains);
    const int next_guess = given.next_ids ? place_among_guesses(given, ends) : NONE;
    const int num_next_guesses = __syncthreads_count(next_guess != NONE);

    const u32 gain = gains[threadIdx.x];
    if (gain && given.is_counted) given.priorities[expert] = raised(priority, now, gain * (1.0f / WHOLE_GAIN));
    const int guess = guesses.place_of(threadIdx.x);
    const int in_queue = gain && slot == NONE ? atomicAdd(&num_missing, 1) : NONE;
    const int in_emptied = in_queue != NONE && guess == NONE ? atomicAdd(&num_unguessed, 1) : NONE;
    const int num_picked = __syncthreads_count(gain), num_evictions = num_unguessed + num_next_guesses;
    if (num_evictions) evict(given, own_victim(given, gains, guesses, now), num_evictions, emptied);
    // The prefetch is stopped this late so that the bus does not idle.
    if (threadIdx.x == 0) claimed = given.own_queue ? atomicExch(&given.own_queue->claimed, CLOSED) : 0;
    __syncthreads();

    if (in_queue != NONE) {
        const Fetch fetch = guess == NONE ? Fetch{int(threadIdx.x), emptied[in_emptied], 0} : rest_of(given, guess, claimed);
        given.fetches[in_queue] = fetch;
        given.slots[expert] = fetch.slot, given.owners[fetch.slot] = expert;
    }
    if (next_guess != NONE) given.next_guesses[next_guess] = {int(threadIdx.x), emptied[num_unguessed + next_guess], 0};
    if (threadIdx.x == 0) {
        *given.queue = {num_missing, 0};
        if (given.next_ids) *given.next_queue = {u32(num_next_guesses), 0};
        keep_totals(given, ends, now, num_picked, num_missing);
    }
}
