// The search for the types whose values are `d * multiplier * level`, with an integer multiplier for each group.
//
// A probe gives each value its nearest level at some scale. With those levels fixed, the error is a parabola in the
// scale, so a probe also judges all the scales around it. The search has four steps:
//
//   1. Each group probes a range of scales, and keeps the parabola with the lowest point.
//   2. The block takes the `d` whose multiples come cheapest on those parabolas.
//   3. Each group probes the multiples next to its own.
//   4. `d` becomes the lowest point of the block's parabola.
//
// A family passes its `Levels`. They have `Parabola probe(Real scale)`, the `OUTERMOST` level, and the one on the
// `OTHER_SIDE` of zero; or the same again, if trying that is not worth half of the probes.
#pragma once
#include "scales.cuh"

// The weighted squared error, less that of a scale of zero.
struct Parabola {
    Real products = 0, squares = 0;  // the weighted sums of x * level and of level * level

    DEVICE void add(Real x, Real weight, Real level) {
        const Real weighted = weight * level;
        products = fused(weighted, x, products);
        squares = fused(weighted, level, squares);
    }

    template <int LANES>
    DEVICE Parabola summed() const { return {sum_across<LANES>(products), sum_across<LANES>(squares)}; }

    DEVICE Real at(Real scale) const { return scale * fused(scale, squares, products * -2); }

    DEVICE Real best_scale() const { return squares > 0 ? products / squares : 0; }
};

// A group's scale is `d` times one of `MULTIPLIERS` evenly spaced integers. The block stores which.
struct Multiplier {
    static constexpr float LAST = FIRST_MULTIPLIER + (MULTIPLIERS - 1) * MULTIPLIER_STEP;
    static constexpr float FURTHEST = -FIRST_MULTIPLIER > LAST ? FIRST_MULTIPLIER : LAST;

    Real number;

    DEVICE static Multiplier nearest(Real ratio, int steps_on = 0) {
        const Real number = fused(ratio, 1.0f / MULTIPLIER_STEP, -float(FIRST_MULTIPLIER) / MULTIPLIER_STEP);
        return {clamped(nearest_integer(number) + steps_on, 0, MULTIPLIERS - 1)};
    }

    DEVICE Real value() const { return fused(number, MULTIPLIER_STEP, FIRST_MULTIPLIER); }
};

struct Scales {
    Real d;
    Multiplier multiplier;

    DEVICE Real of_group() const { return d * multiplier.value(); }
};

// Step 1. The scales put the group's peak at `SWEEP_FROM` to `SWEEP_TO` hundredths of the outermost level, on each
// side in turn. The first is that of plain rounding, and one more probe refines the best.
template <typename Levels>
DEVICE Parabola sweep(const Levels& levels, Real peak) {
    ArgMin<Parabola> best = {};
#pragma unroll 1
    for (int i = 0; i <= PROBES; ++i) {
        const Real reach = i ? spaced(i - 1, PROBES - 1, SWEEP_FROM / 100.0f, SWEEP_TO / 100.0f) : 1;
        const Real outermost = i % 2 ? Levels::OTHER_SIDE : Levels::OUTERMOST;
        const Parabola found = levels.probe(i < PROBES ? peak / (reach * outermost) : best.choice.best_scale());
        best.offer(found, found.at(GROUPS == 1 ? saturated_half(found.best_scale()) : found.best_scale()));
    }
    return best.choice;
}

// Step 2. The largest scale may lose a little to the others, or leave the last multipliers unused.
DEVICE Real choose_d(const Parabola& own) {
    const Real scale = own.best_scale(), usual = peak_across<BLOCK_LANES>(scale) * (1 / Multiplier::FURTHEST);
    ArgMin<Real> best = {nonzero_half(usual)};
#pragma unroll 1
    for (int i = 0; i < D_CANDIDATES; ++i) {
        const Real d = nonzero_half(usual * spaced(i, D_CANDIDATES, D_FROM / 100.0f, D_TO / 100.0f));
        const Real residual = fused(d, Multiplier::nearest(scale / d).value(), -scale);
        best.offer(d, sum_across<BLOCK_LANES>(own.squares * residual * residual));
    }
    return best.choice;
}

// Steps 3 and 4.
template <typename Levels>
DEVICE Scales choose_multipliers(const Levels& levels, Parabola swept, Real d) {
    struct Choice {
        Parabola parabola;
        Multiplier multiplier;
    };
    const Real inverse = reciprocal(d), ratio = swept.best_scale() * inverse;
    ArgMin<Choice> best = {{swept, Multiplier::nearest(ratio)}};
    best.cost = swept.at(d * best.choice.multiplier.value());
#pragma unroll 1
    for (int steps = -1; steps <= 1; ++steps) {
        const Parabola found = levels.probe(d * Multiplier::nearest(ratio, steps).value());
        const Multiplier multiplier = Multiplier::nearest(found.best_scale() * inverse);
        best.offer({found, multiplier}, found.at(d * multiplier.value()));
    }
    const auto [parabola, multiplier] = best.choice;
    const Real factor = multiplier.value();
    const Parabola in_d = {parabola.products * factor, parabola.squares * factor * factor};
    return {saturated_half(in_d.summed<BLOCK_LANES>().best_scale()), multiplier};
}

template <typename Levels>
DEVICE Scales search(const Levels& levels, Real peak) {
    const Parabola swept = sweep(levels, peak);
    if constexpr (GROUPS == 1) return {saturated_half(swept.best_scale()), {0}};
    else return choose_multipliers(levels, swept, choose_d(swept));
}

template <typename Levels>
DEVICE bool is_in_range(Real peak) {
    constexpr float REACH = Levels::OUTERMOST * Multiplier::FURTHEST * LARGEST_HALF;
    return !(magnitude(peak) > magnitude(REACH));
}
