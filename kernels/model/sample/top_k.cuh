// Finds the k-th largest logit without sorting. A distance's bits order as an integer's, so it goes a digit at a time.
#pragma once
#include "logits.cuh"

constexpr int DIGIT_BITS = 10, DIGITS = 3;  // the first digit has one bit more
constexpr int BINS = 2 << DIGIT_BITS, LANE_BINS = BINS / WARP;

DEVICE u32 sum_up_to_lane(u32 own) {
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, own, distance);
        if (lane_id() >= distance) own += earlier;
    }
    return own;
}

struct Histogram {
    u32 bins[BINS];
    u32 crossed, still_wanted;

    // By one warp: finds the bin in which the running count reaches `wanted`, and how much it has to add.
    DEVICE void find_crossing(u32 wanted) {
        u32 own = 0, bin = lane_id() * LANE_BINS;
#pragma unroll 16
        for (int i = 0; i < LANE_BINS; ++i) own += bins[bin + (i + lane_id()) % LANE_BINS];
        const u32 reached = sum_up_to_lane(own);
        __syncwarp();
        if (reached - own >= wanted || reached < wanted) return;
        u32 rest = wanted - (reached - own);
        while (bins[bin] < rest) rest -= bins[bin++];
        crossed = bin, still_wanted = rest;
    }
};

// A reach that holds at least k tokens, and seldom many more: within it, each warp has its share of threads' best ones.
DEVICE float bound_on_top_k(const Logits& logits, u32 k) {
    constexpr int WARPS = THREADS / WARP;
    u32 as_near = 0;
#pragma unroll
    for (int lane = 0; lane < WARP; ++lane) {
        as_near += __shfl_sync(ALL_LANES, logits.own_distance, lane) <= logits.own_distance;
    }
    const float own = as_near >= (k + WARPS - 1) / WARPS ? logits.own_distance : infinity();
    const float of_warp = warp_reduce(own, [](float a, float b) { return fminf(a, b); });
    return block_reduce<THREADS>(of_warp, 0.0f, [](float a, float b) { return fmaxf(a, b); });
}

// The distance of the k-th largest logit. Those that tie with it are within reach too.
DEVICE float reach_of_top_k(Logits& logits, u32 k) {
    __shared__ Histogram histogram;
    const float bound = bound_on_top_k(logits, k);
    logits.make_shortlist(bound);
    u32 found = 0;
#pragma unroll 1
    for (int digit = 0; digit < DIGITS; ++digit) {
        const int shift = (DIGITS - 1 - digit) * DIGIT_BITS;
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histogram.bins[bin] = 0;
        __syncthreads();
        logits.for_each_within(bound, [&](u32, float distance) {
            const u32 bin = (__float_as_uint(distance) - found) >> shift;
            if (bin < BINS) atomicAdd(histogram.bins + bin, 1);
        });
        __syncthreads();
        if (threadIdx.x < WARP) histogram.find_crossing(digit ? histogram.still_wanted : k);
        __syncthreads();
        found += histogram.crossed << shift;
    }
    return __uint_as_float(found);
}
