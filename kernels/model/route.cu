// Picks each row's best experts, and weighs them. A warp takes one row, and lane i has experts i, i + 32 and so on.
// qdequant/models/checkpoint/gating.py explains the constants.
#include "math.cuh"

constexpr int LANE_EXPERTS = (EXPERTS + WARP - 1) / WARP;
constexpr int GROUP_EXPERTS = EXPERTS / GROUPS;
constexpr u32 TAKEN = 0;  // a rank below all others

using Ranks = u32[LANE_EXPERTS];

DEVICE int own_expert(int i) { return i * WARP + lane_id(); }

// The best expert that is left, and of equals the first.
DEVICE u32 take_best(Ranks& ranks, float& merit) {
    u32 rank = ranks[0], expert = lane_id();
#pragma unroll
    for (int i = 1; i < LANE_EXPERTS; ++i) {
        if (ranks[i] > rank) rank = ranks[i], expert = own_expert(i);
    }
    const u32 best_rank = __reduce_max_sync(ALL_LANES, rank);
    const u32 best = ~__reduce_max_sync(ALL_LANES, rank == best_rank ? ~expert : 0);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        if (own_expert(i) == best) ranks[i] = TAKEN;
    }
    merit = value_of_rank(best_rank);
    return best;
}

// What the experts are ranked by. A softmax keeps the order of the logits.
DEVICE float merit_of(const RouteParameters& given, float logit, int expert) {
    if constexpr (IS_SIGMOID) return sigmoid(logit) + (given.bias ? given.bias[expert] : 0);
    return logit;
}

// DeepSeek V2, with its softmax, judges a group by its best expert. V3 adds the second best.
DEVICE float group_merit(const Ranks& ranks, int group) {
    Ranks members;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) members[i] = own_expert(i) / GROUP_EXPERTS == group ? ranks[i] : TAKEN;
    float best, second = 0;
    take_best(members, best);
    if constexpr (IS_SIGMOID) take_best(members, second);
    return best + second;
}

DEVICE void keep_best_groups(Ranks& ranks) {
    u32 own_rank = TAKEN;  // lane i has group i
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const u32 rank = rank_of(group_merit(ranks, group));
        if (group == lane_id()) own_rank = rank;
    }
    int better = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        const u32 rank = __shfl_sync(ALL_LANES, own_rank, group);
        better += rank > own_rank || (rank == own_rank && group < lane_id());
    }
    const u32 kept = __ballot_sync(ALL_LANES, better < GROUPS_PER_TOKEN);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        if (own_expert(i) < EXPERTS && !(kept >> own_expert(i) / GROUP_EXPERTS & 1)) ranks[i] = TAKEN;
    }
}

DEVICE float softmax_total(const float* logits, float largest) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        if (own_expert(i) < EXPERTS) total += exponential(logits[own_expert(i)] - largest);
    }
    return warp_sum(total);
}

// Lane i has pick i, and gets its weight.
DEVICE float weigh(const float* logits, u32 expert, float merit) {
    constexpr float LEAST_TOTAL = 1e-20f;  // sigmoids may all be 0
    const float largest = __shfl_sync(ALL_LANES, merit, 0);
    const float score = IS_SIGMOID ? sigmoid(logits[expert]) : exponential(merit - largest);
    if constexpr (NORMALIZES) return score * reciprocal(warp_sum(lane_id() < EXPERTS_PER_TOKEN ? score : 0) + LEAST_TOTAL);
    return IS_SIGMOID ? score : score * reciprocal(softmax_total(logits, largest));
}

extern "C" __global__ void __launch_bounds__(WARP) route(const RouteParameters given) {
    if (IS_SIGMOID && given.bias && lane_id() < LANE_EXPERTS) prefetch_to_l2(given.bias + lane_id() * WARP);
    take_turn();
    const float* logits = given.logits + u64(blockIdx.x) * given.row_stride;
    Ranks ranks;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        const int expert = own_expert(i);
        ranks[i] = expert < EXPERTS ? rank_of(merit_of(given, logits[expert], expert)) : TAKEN;
    }
    if constexpr (GROUPS > 1) keep_best_groups(ranks);

    u32 picked = 0;  // lane i keeps pick i
    float picked_merit = 0;
#pragma unroll
    for (int pick = 0; pick < EXPERTS_PER_TOKEN; ++pick) {
        float merit;
        const u32 expert = take_best(ranks, merit);
        if (pick == lane_id()) picked = expert, picked_merit = merit;
    }
    const float weight = weigh(logits, picked, picked_merit) * given.scale;
    if (lane_id() < EXPERTS_PER_TOKEN) {
        given.ids[blockIdx.x * EXPERTS_PER_TOKEN + lane_id()] = picked;
        given.weights[blockIdx.x * EXPERTS_PER_TOKEN + lane_id()] = weight;
    }
}
