// Picks each row's best experts, and weighs them by a softmax over their logits. A warp takes one row.
#include "math.cuh"

constexpr int LANE_EXPERTS = (EXPERTS + WARP - 1) / WARP;
constexpr u32 TAKEN = 0;  // a rank below all others

// The best expert that is left, and of equals the first.
DEVICE u32 take_best(u32 (&ranks)[LANE_EXPERTS], float& logit) {
    u32 rank = ranks[0], expert = lane_id();
#pragma unroll
    for (int i = 1; i < LANE_EXPERTS; ++i) {
        if (ranks[i] > rank) rank = ranks[i], expert = i * WARP + lane_id();
    }
    const u32 best_rank = __reduce_max_sync(ALL_LANES, rank);
    const u32 best = ~__reduce_max_sync(ALL_LANES, rank == best_rank ? ~expert : 0);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        if (i * WARP + lane_id() == best) ranks[i] = TAKEN;
    }
    logit = value_of_rank(best_rank);
    return best;
}

extern "C" __global__ void __launch_bounds__(WARP) route(const RouteParameters given) {
    take_turn();
    const float* logits = given.logits + u64(blockIdx.x) * given.row_stride;
    u32 ranks[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
        const int expert = i * WARP + lane_id();
        ranks[i] = expert < EXPERTS ? rank_of(logits[expert]) : TAKEN;
    }

    u32 own_expert = 0;  // lane i keeps pick i
    float own_logit = -infinity();
#pragma unroll
    for (int pick = 0; pick < EXPERTS_PER_TOKEN; ++pick) {
        float logit;
        const u32 expert = take_best(ranks, logit);
        if (pick == lane_id()) own_expert = expert, own_logit = logit;
    }
    const float weight = exponential(own_logit - __shfl_sync(ALL_LANES, own_logit, 0)), total = warp_sum(weight);
    if (lane_id() < EXPERTS_PER_TOKEN) {
        given.ids[blockIdx.x * EXPERTS_PER_TOKEN + lane_id()] = own_expert;
        given.weights[blockIdx.x * EXPERTS_PER_TOKEN + lane_id()] = weight * reciprocal(total);
    }
}
