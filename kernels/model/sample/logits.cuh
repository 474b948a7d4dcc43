// A block's passes over one row of logits. Each thread visits the same tokens in every pass.
#pragma once
#include "../math.cuh"

constexpr int RUN = VOCAB_SIZE % 4 ? 1 : 4;  // logits in a load
struct alignas(RUN * sizeof(float)) Run { float values[RUN]; };

template <typename Visit>
DEVICE void for_each_logit(const float* values, Visit visit) {
#pragma unroll 8
    for (int number = threadIdx.x; number < VOCAB_SIZE / RUN; number += THREADS) {
        const Run run = reinterpret_cast<const Run*>(values)[number];
#pragma unroll
        for (int i = 0; i < RUN; ++i) visit(number * RUN + i, run.values[i]);
    }
}

// A token with its score. The higher score is the greater, and of equal ones the lower token. 0 is below them all.
using Ranked = u64;

DEVICE Ranked ranked(u32 token, float score) { return u64(rank_of(score)) << 32 | ~token; }
DEVICE int token_of(Ranked ranked) { return ~u32(ranked); }
DEVICE float score_of(Ranked ranked) { return value_of_rank(ranked >> 32); }

DEVICE Ranked best_in_block(Ranked own) {
    return block_reduce<THREADS>(own, Ranked(0), [](Ranked a, Ranked b) { return max(a, b); });
}

// Cuts go by a logit's distance below the top one. A cut's reach is the greatest distance that it keeps.
class Logits {
public:
    const float* values;
    float top;  // infinite if any is NaN
    int top_token;
    float own_distance;  // of the best of this thread's tokens

    DEVICE explicit Logits(const float* values) : values(values) {
        float own_top = -infinity();
        u32 own_token = 0;
        for_each_logit(values, [&](u32 token, float logit) {
            if (!(logit <= own_top)) own_top = fminf(logit, infinity()), own_token = token;
        });
        const Ranked best = best_in_block(ranked(own_token, own_top));
        top = score_of(best), top_token = token_of(best), own_distance = fabsf(top - own_top);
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
        for_each_logit(values, [&](u32 token, float logit) {
            if (const float distance = fabsf(top - logit); distance <= reach) visit(token, distance);
        });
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

    Candidate shortlist[SHORTLIST];
    float shortlist_reach = -1;
};
