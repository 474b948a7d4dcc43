// What the searches share: candidates, float16 scales, and rounding to evenly spaced codes.
#pragma once
#include "lanes.cuh"

// The cheapest of the candidates that it was offered; or the first of equals. A cost of NaN never wins.
template <typename T>
struct ArgMin {
    T choice;
    Real cost = infinity();

    DEVICE void offer(const T& candidate, Real its_cost) {
        if (its_cost < cost) choice = candidate, cost = its_cost;
    }
};

// Number `i` of `count` evenly spaced numbers from `first` to `last`.
DEVICE Real spaced(int i, int count, float first, float last) {
    return fused(i, (last - first) / (count - 1), first);
}

DEVICE Real saturated_half(Real scale) { return rounded_to_half(clamped(scale, -LARGEST_HALF, LARGEST_HALF)); }

// For a unit whose multiples must reach some scale. It is never zero, and among the subnormals, whose steps are
// coarse, it is rounded away from zero.
DEVICE Real nonzero_half(Real unit) {
    constexpr float OVER_HALF_A_STEP = 0x1.1p-25f;
    return saturated_half(unit + (is_negative(unit) ? -OVER_HALF_A_STEP : OVER_HALF_A_STEP));
}

// Adding this to a small number rounds it to an integer, which is then in the low bits.
constexpr float INTEGER_BIAS = 0x1.8p23f;

// The nearest of the codes 0 to `TOP` for a value, in two instructions, where code 0 stands for `lowest`.
template <int TOP>
struct Rounding {
    Real factor, addend;

    DEVICE Rounding(Real scale, Real lowest) : factor(reciprocal(scale * TOP)), addend(-lowest * factor) {}

    DEVICE Real biased(Real x) const { return fused(fused_to_unit(x, factor, addend), TOP, INTEGER_BIAS); }

    DEVICE int code(Real x) const { return bits_of(biased(x)) - bits_of(INTEGER_BIAS); }
};
