// From a column's importance to the weight of a value's squared error.
#pragma once
#include "inputs.cuh"
#include "lanes.cuh"

// Values of no importance still count a little, so that they stay near where they were.
constexpr float LEAST_WEIGHT_IN_GROUP = 0x1p-16f, LEAST_WEIGHT_IN_BLOCK = 0x1p-30f;

DEVICE bool is_weight(Real a) { return bits_of(a) < INFINITE_BITS || bits_of(a) == bits_of(-0.0f); }

DEVICE void load_importance(const Parameters& params, u64 first_value, Values& importance) {
    const u64 first = first_value / params.matrix_values * params.columns + first_value % params.columns;
    load_floats(params.importance, params.importance_type, first, importance);
    bool is_valid = true;
    for_own_values([&](int i) { is_valid &= is_weight(importance[i]); });
    if (!is_valid) report_fault(params, BAD_IMPORTANCE, first);
}

// The largest of a block's weights is about 1, whatever the unit of `importance`.
DEVICE void load_weights(const Parameters& params, u64 first_value, Fragment& fragment) {
    for_own_values([&](int i) { fragment.weights[i] = 1; });
    if (!params.importance) return;
    load_importance(params, first_value, fragment.weights);
    const Real of_group = largest_across<GROUP_LANES>(highest_of_lane(fragment.weights));
    const Real unit = reciprocal(clamped(largest_across<BLOCK_LANES>(of_group), 0x1p-126f, 0x1p126f));
    const Real least = fused(of_group * unit, LEAST_WEIGHT_IN_GROUP, LEAST_WEIGHT_IN_BLOCK);
    for_own_values([&](int i) { fragment.weights[i] = fused(fragment.weights[i], unit, least); });
}
