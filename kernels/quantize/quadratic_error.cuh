// The error of evenly spaced levels with an offset, for fixed codes: a paraboloid in the scale and the minimum.
#pragma once
#include "scales.cuh"

// Values are `scale * code - minimum`. In a K-quant, the two are the block's `d` and `dmin` times integers.
struct ScaleMin {
    Real scale, minimum;

    DEVICE ScaleMin operator*(ScaleMin other) const { return {scale * other.scale, minimum * other.minimum}; }
};

// The values that share a scale. They are kept less their weighted mean, or else the sums would cancel.
struct Group {
    const Values& weights;
    Values centered;
    Real weight = 0, mean = 0, inverse_weight;

    DEVICE explicit Group(const Fragment& fragment) : weights(fragment.weights) {
        for_own_values([&](int i) { weight = weight + weights[i], mean = fused(weights[i], fragment.x[i], mean); });
        inverse_weight = reciprocal(weight);
        mean = mean * inverse_weight;
        for_own_values([&](int i) { centered[i] = fragment.x[i] - mean; });
    }

    DEVICE Rounding<TOP_CODE> rounding(ScaleMin fit) const { return {fit.scale, -fit.minimum - mean}; }
};

// The weighted squared error, less that of the mean alone.
struct QuadraticError {
    Real products, squares;  // weighted sums of value * code and of code * code, both less their means
    Real mean_code;

    // Gives each value its nearest code at that scale and minimum.
    DEVICE static QuadraticError probe(const Group& group, ScaleMin fit) {
        const auto nearest = group.rounding(fit);
        const Real origin = nearest.biased(0);  // the code of the mean
        Real products = 0, squares = 0, sum = 0;
        for_own_values([&](int i) {
            const Real code = nearest.biased(group.centered[i]) - origin, weighted = group.weights[i] * code;
            products = fused(weighted, group.centered[i], products);
            squares = fused(weighted, code, squares);
            sum = sum + weighted;
        });
        const Real shift = sum * group.inverse_weight;
        return {products, fused(-shift, sum, squares), origin - INTEGER_BIAS + shift};
    }

    DEVICE Real best_minimum(const Group& group, Real scale) const { return fused(scale, mean_code, -group.mean); }

    DEVICE Real at(const Group& group, ScaleMin fit) const {
        const Real residual = best_minimum(group, fit.scale) - fit.minimum;
        return fused(fit.scale, fused(fit.scale, squares, products * -2), group.weight * residual * residual);
    }

    // The minimums of a K-quant cannot be negative. The other types have any that float16 holds.
    DEVICE ScaleMin best_fit(const Group& group) const {
        const Real scale = squares > 0 ? larger(products / squares, 0) : 0, minimum = best_minimum(group, scale);
        if constexpr (GROUPS == 1) {
            return {saturated_half(scale), saturated_half(best_minimum(group, saturated_half(scale)))};
        }
        if (!(minimum < 0)) return {scale, minimum};
        const Real weighted = group.weight * mean_code;
        return {larger(fused(weighted, group.mean, products) / fused(weighted, mean_code, squares), 0), 0};
    }
};
