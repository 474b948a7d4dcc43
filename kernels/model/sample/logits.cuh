// A block's passes over one row of logits. Each thread visits the same tokens in every pass.
//
// The row is cut into parts, and each thread's best token in each is noted first. Passes then skip most of the parts.
#pragma once
#include "../math.cuh"

struct alignas(RUN * sizeof(float)) Run { float values[RUN]; };

template <typename Visit>
DEVICE void for_each_logit_of_part(const float* values, int part, Visit visit) {
    Run runs[PART_RUNS];
    const int first = part * PART_RUNS * THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PART_RUNS; ++i) {
        runs[i] = reinterpret_cast<const Run*>(values)[min(first + i * THREADS, VOCAB_SIZE / RUN - 1)];
    }
#pragma unroll
    for (int i = 0; i < PART_RUNS * RUN; ++i) {
        const int token = (first + i / RUN * THREADS) * RUN + i % RUN;
        if (token < VOCAB_SIZE) visit(token, runs[i / RUN].values[i % RUN]);
    }
}

template <typename Visit>
DEVICE void for_each_logit(const float* values, Visit visit) {
#pragma unroll 2
    for (int part = 0; part < PARTS; ++part) for_each_logit_of_part(values, part, visit);
}

// A token with its score. The higher score is the greater, and of equal ones the lower token. 0 is below them all.
using Ranked = u64;

DEVICE Ranked ranked(u32 token, float score) { return u64(rank_of(score)) << 32 | ~token; }
DEVICE int token_of(Ranked ranked) { return ~u32(ranked); }
DEVICE float score_of(Ranked ranked) { return value_of_rank(ranked >> 32); }

DEVICE Ranked best_in_block(Ranked own) {
    return block_reduce<THREADS>(own, Ranked(0), [](Ranked a, Ranked b) { return max(a, b); });
}

// This thread's best token in each part of a row. A NaN counts as infinite.
class PartBests {
public:
    DEVICE PartBests(Ranked* all_rows, u32 row) : own(all_rows + u64(row) * PARTS * THREADS + threadIdx.x) {}

    DEVICE Ranked operator[](int part) const { return own[part * THREADS]; }

    DEVICE void find(const float* values, int part) const {
        float top = -infinity();
        u32 top_token = 0;
        for_each_logit_of_part(values, part, [&](u32 token, float logit) {
            if (!(logit <= top)) top = fminf(logit, infinity()), top_token = token;
        });
        own[part * THREADS] = ranked(top_token, top);
    }

    DEVICE void find_all(const float* values) const {
#pragma unroll 2
        for (int part = 0; part < PARTS; ++part) find(values, part);
    }

private:
    Ranked* own;
};

// Cuts go by a logit's distance below the top one. A cut's reach is the greatest distance that it keeps.
class Logits {
public:
    const float* values;
    float top;  // infinite if any is NaN
    int top_token;
    float own_distance;  // of the best of this thread's tokens

    DEVICE Logits(const float* values, PartBests bests) : values(values), bests(bests) {
        Ranked own = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) own = max(own, bests[part]);
        const Ranked best = best_in_block(own);
        top = score_of(best), top_token = token_of(best), own_distance = fabsf(top - score_of(own));
    }

    // Calls `visit(token, distance)`. After a narrow cut most threads have nothing to read.
    template <typename Visit>
    DEVICE void for_each_within(float reach, Visit visit) const {
        if (own_distance > reach) return;
        if (reach <= shortlist_reach) {
#pragma unroll
            for (const Candidate& candidate : shortlist) {
                if (candidate.distance <= reach) visit(candidate.token, candidate.distance);
            }
            return;
        }
        for (u32 parts = parts_within(reach); parts; parts &= parts - 1) {
            for_each_logit_of_part(values, __ffs(parts) - 1, [&](u32 token, float logit) {
                if (const float distance = fabsf(top - logit); distance <= reach) visit(token, distance);
            });
        }
    }

    // Spares later passes within that reach their loads, in each thread that has few enough tokens there.
    DEVICE void make_shortlist(float reach) {
        int count = 0;
        for (Candidate& candidate : shortlist) candidate = {0, infinity()};
        for_each_within(reach, [&](u32 token, float distance) {
#pragma unroll
            for (int i = SHORTLIST - 1; i > 0; --i) shortlist[i] = shortlist[i - 1];
            shortlist[0] = {token, distance}, ++count;
        });
        if (count <= SHORTLIST && reach < infinity()) shortlist_reach = reach;
    }

private:
    static constexpr int SHORTLIST = 4;
    struct Candidate {
        u32 token;
        float distance;
    };

    // A mask of the parts in which this thread has a token within that reach.
    DEVICE u32 parts_within(float reach) const {
        static_assert(PARTS <= 32);
        u32 parts = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) parts |= u32(fabsf(top - score_of(bests[part])) <= reach) << part;
        return parts;
    }

    PartBests bests;
    Candidate shortlist[SHORTLIST];
    float shortlist_reach = -1;
};
