// A block's values lie in the registers of neighbouring lanes. A group is the values that share a scale.
//
//                      | group 0           | group 1           |     | group 7           |
//   Q4_K, 32 a lane    | lane 0            | lane 1            | ... | lane 7            |   4 blocks to a warp
//   IQ3_S, 8 a lane    | 0  | 1  | 2  | 3  | 4  | 5  | 6  | 7  | ... | 28 | 29 | 30 | 31 |   1 block to a warp
//
// All lanes of a warp must reach each of the reductions here.
#pragma once
#include "real.cuh"

constexpr int BLOCK_LANES = BLOCK_VALUES / LANE_VALUES;
constexpr int GROUP_LANES = GROUP_VALUES / LANE_VALUES;
constexpr int GROUPS = BLOCK_VALUES / GROUP_VALUES;
constexpr int RESIDENT_BLOCKS = THREADS / BLOCK_LANES;  // those that one thread block quantizes

using Values = Real[LANE_VALUES];

// A lane's part of a block, and the weight of each value's squared error.
struct Fragment {
    Values x, weights;
};

DEVICE int lane_in_block() { return threadIdx.x % BLOCK_LANES; }

DEVICE int own_group() { return lane_in_block() / GROUP_LANES; }

DEVICE int own_block() { return threadIdx.x / BLOCK_LANES; }

template <typename Visit>
DEVICE void for_own_values(Visit visit) {
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) visit(i);
}

// A butterfly, so every lane ends with the same bits. `combine` also learns whether its own values are the later ones.
template <int LANES, typename Combine>
DEVICE Real reduce_across(Real value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        const Real other = __shfl_xor_sync(ALL_LANES, value.value, distance);
        value = combine(value, other, threadIdx.x & distance);
    }
    return value;
}

template <int LANES>
DEVICE Real sum_across(Real value) { return reduce_across<LANES>(value, [](Real a, Real b, bool) { return a + b; }); }

template <int LANES>
DEVICE Real largest_across(Real value) {
    return reduce_across<LANES>(value, [](Real a, Real b, bool) { return larger(a, b); });
}

// The first of those that are furthest from zero.
template <int LANES>
DEVICE Real peak_across(Real value) {
    return reduce_across<LANES>(value, [](Real own, Real other, bool is_later) {
        return is_later ? larger_magnitude(other, own) : larger_magnitude(own, other);
    });
}

DEVICE bool anywhere_in_block(bool holds) {
    constexpr u32 FIRST_BLOCK = ALL_LANES >> (WARP - BLOCK_LANES);
    return __ballot_sync(ALL_LANES, holds) >> (lane_id() - lane_in_block()) & FIRST_BLOCK;
}

template <typename Combine>
DEVICE Real fold(const Values& values, Combine combine) {
    Real result = values[0];
#pragma unroll
    for (int i = 1; i < LANE_VALUES; ++i) result = combine(result, values[i]);
    return result;
}

DEVICE Real peak_of_group(const Values& values) {
    return peak_across<GROUP_LANES>(fold(values, [](Real a, Real b) { return larger_magnitude(a, b); }));
}

DEVICE Real highest_of_lane(const Values& values) { return fold(values, [](Real a, Real b) { return larger(a, b); }); }

DEVICE Real lowest_of_lane(const Values& values) { return fold(values, [](Real a, Real b) { return smaller(a, b); }); }
