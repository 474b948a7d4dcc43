// Finds the PICKED_BLOCKS best of a row's scores, with a block of PICK_THREADS. Scores are not negative, so their bits
// order as they do.
#pragma once
#include "../../model/math.cuh"

constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS, LANE_DIGITS = DIGITS / WARP, PICK_WARPS = PICK_THREADS / WARP;

// The worst score that is picked, or its first digits, and how many of the scores that begin so are picked.
struct Threshold {
    u32 score, ties;
};

// The sum over the lanes before this one.
DEVICE u32 sum_before(u32 own) {
    u32 sum = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const u32 other = __shfl_up_sync(ALL_LANES, sum, distance);
        if (lane_id() >= distance) sum += other;
    }
    return sum - own;
}

// One warp goes down from the highest digit, until it has passed enough scores.
DEVICE void choose_digit(const u32 (&counts)[DIGITS], int shift, Threshold& threshold) {
    const Threshold before = threshold;
    const int highest = DIGITS - 1 - lane_id() * LANE_DIGITS;
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < LANE_DIGITS; ++i) own += counts[highest - i];
    u32 better = sum_before(own);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LANE_DIGITS; ++i) {
        const u32 count = counts[highest - i];
        if (better < before.ties && before.ties <= better + count) {
            threshold = {before.score | u32(highest - i) << shift, before.ties - better};
        }
        better += count;
    }
}

DEVICE Threshold find_threshold(const u32* scores, u32 count) {
    __shared__ u32 counts[DIGITS];
    __shared__ Threshold threshold;
    if (threadIdx.x == 0) threshold = {0, PICKED_BLOCKS};
    u32 known_bits = 0;
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        for (int digit = threadIdx.x; digit < DIGITS; digit += PICK_THREADS) counts[digit] = 0;
        __syncthreads();
        const u32 known = threshold.score;
#pragma unroll 4
        for (u32 i = threadIdx.x; i < count; i += PICK_THREADS) {
            const u32 score = scores[i];
            if ((score & known_bits) == known) atomicAdd(&counts[score >> shift & DIGITS - 1], 1);
        }
        __syncthreads();
        if (threadIdx.x < WARP) choose_digit(counts, shift, threshold);
        __syncthreads();
        known_bits |= u32(DIGITS - 1) << shift;
    }
    return threshold;
}

// Lists the best scores' indices in ascending order. Of equals it takes the first. Each warp has a stretch of them.
DEVICE void list_best(const u32* scores, u32 count, int* picks) {
    __shared__ u32 better_in_warp[PICK_WARPS], equal_in_warp[PICK_WARPS];
    const Threshold threshold = find_threshold(scores, count);
    const u32 warp = threadIdx.x / WARP, stretch = (count + PICK_THREADS - 1) / PICK_THREADS * WARP;
    u32 better = 0, equal = 0;
    const auto walk = [&](auto visit) {
        for (u32 first = warp * stretch; first < min((warp + 1) * stretch, count); first += WARP) {
            const u32 i = first + lane_id(), score = scores[min(i, count - 1)];
            const u32 are_better = __ballot_sync(ALL_LANES, i < count && score > threshold.score);
            const u32 are_equal = __ballot_sync(ALL_LANES, i < count && score == threshold.score);
            visit(i, are_better, are_equal);
            better += __popc(are_better), equal += __popc(are_equal);
        }
    };
    walk([](u32, u32, u32) {});
    if (lane_id() == 0) better_in_warp[warp] = better, equal_in_warp[warp] = equal;
    __syncthreads();
    better = __shfl_sync(ALL_LANES, sum_before(lane_id() < PICK_WARPS ? better_in_warp[lane_id()] : 0), warp);
    equal = __shfl_sync(ALL_LANES, sum_before(lane_id() < PICK_WARPS ? equal_in_warp[lane_id()] : 0), warp);
    walk([&](u32 i, u32 are_better, u32 are_equal) {
        const u32 own = 1u << lane_id(), equal_before = equal + __popc(are_equal & own - 1);
        if (are_better & own || (are_equal & own && equal_before < threshold.ties)) {
            picks[better + __popc(are_better & own - 1) + min(equal_before, threshold.ties)] = i;
        }
    });
}
