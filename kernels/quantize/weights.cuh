// From a column's importance to the weight of a value's squared error.
#pragma once
#include "inputs.cuh"
#include "lanes.cuh"

// Values of no importance still count a little, so that they stay near where they were.
constexpr float LEAST_WEIGHT_IN_GROUP = 0x1p-16f, LEAST_WEIGHT_IN_BLOCK = 0x1p-30f;

DEVICE bool is_weight(Real a) { return bits_of(a) < INFINITE_BITS || bits_of(a) == bits_of(-0.0f); }

DEVICE void load_importance(const Parameters& given, u64 first_value, Values& importance) {
    const u64 first = first_value / given.matrix_values * given.columns + first_value % given.columns;
    load_floats(given.importance, given.importance_type, first, importance);
    bool is_valid = true;
    for_own_values([&](int i) { is_valid &= is_weight(importance[i]); });
    if (!is_valid) report(given, BAD_IMPORTANCE, first);
}

// The largest of a block's weights is about 1, whatever the unit of `importance`.
DEVICE void weigh(const Parameters& given, u64 first_value, Share& share) {
    for_own_values([&](int i) { share.weights[i] = 1; });
    if (!given.importance) return;
    load_importance(given, first_value, share.weights);
    const Real of_group = largest_across<GROUP_LANES>(highest_of_lane(share.weights));
    const Real unit = reciprocal(clamped(largest_across<BLOCK_LANES>(of_group), 0x1p-126f, 0x1p126f));
    const Real least = fused(of_group * unit, LEAST_WEIGHT_IN_GROUP, LEAST_WEIGHT_IN_BLOCK);
    for_own_values([&](int i) { share.weights[i] = fused(share.weights[i], unit, least); });
}
