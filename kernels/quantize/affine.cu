// Evenly spaced levels with an offset: Q2_K, Q4_K and Q5_K, and with importance Q4_1 and Q5_1.
//
// The four steps are those of proportional.cuh, with a scale and a minimum wherever that has a scale.
#include "blocks.cuh"
#include "quadratic_error.cuh"
#include "pack.cuh"

constexpr int TOP_MULTIPLIER = FIRST_MULTIPLIER + MULTIPLIERS - 1;

struct Pair {
    Real first, second;
};

// Pair `i` of a sequence that covers a square evenly, however many are taken. Both run `FROM` and `TO` some hundredths,
// but in pair 0 both are the `USUAL`.
template <int FROM, int TO, int USUAL>
DEVICE Pair quasirandom_pair(u32 i) {
    const auto coordinate = [&](u32 step) {
        const Real fraction = from_bits(bits_of(1.0f) | (SIGN_BIT + i * step) >> 9) - 1;
        return i ? fused(fraction, (TO - FROM) / 100.0f, FROM / 100.0f) : Real(USUAL / 100.0f);
    };
    return {coordinate(0xc13fa9a9), coordinate(0x91e10da5)};  // 2^32 over the plastic number, and over its square
}

// Step 1. Each end of the group's range lies `SWEEP_FROM` to `SWEEP_TO` hundredths of a step beyond the outermost
// level. The first probe is that of plain rounding, and one more refines the best.
DEVICE QuadraticError sweep(const Group& group, Real lowest, Real highest) {
    ArgMin<QuadraticError> best = {};
#pragma unroll 1
    for (int i = 0; i <= PROBES; ++i) {
        const auto [below, above] = quasirandom_pair<SWEEP_FROM, SWEEP_TO, 0>(i);
        const Real scale = (highest - lowest) / (below + above + TOP_CODE);
        const ScaleMin fit = i < PROBES ? ScaleMin{scale, -fused(below, scale, lowest)} : best.choice.best_fit(group);
        const QuadraticError found = QuadraticError::probe(group, fit);
        best.offer(found, found.at(group, found.best_fit(group)));
    }
    return best.choice;
}

// A K-quant's super-block scales, `d` and `dmin`. Each group multiplies them by its own pair of integers.
struct SuperScales {
    ScaleMin unit, inverse;

    DEVICE explicit SuperScales(ScaleMin unit)
        : unit(unit), inverse{reciprocal(unit.scale), reciprocal(unit.minimum)} {}

    DEVICE ScaleMin fit(ScaleMin multipliers) const { return unit * multipliers; }

    // The minimum makes up for the rounding of the scale.
    DEVICE ScaleMin nearest(const Group& group, const QuadraticError& quadratic, Real scale, int steps_on = 0) const {
        const Real of_scale = clamped(nearest_integer(scale * inverse.scale) + steps_on, 0, TOP_MULTIPLIER);
        const Real minimum = quadratic.best_minimum(group, unit.scale * of_scale);
        return {of_scale, clamped(nearest_integer(minimum * inverse.minimum), 0, TOP_MULTIPLIER)};
    }
};

// Step 2.
DEVICE SuperScales choose_super_scales(const Group& group, const QuadraticError& own) {
    const ScaleMin ideal = own.best_fit(group);
    const Real usual_d = largest_across<BLOCK_LANES>(ideal.scale) * (1.0f / TOP_MULTIPLIER);
    const Real usual_dmin = largest_across<BLOCK_LANES>(ideal.minimum) * (1.0f / TOP_MULTIPLIER);
    ArgMin<ScaleMin> best = {{nonzero_half(usual_d), nonzero_half(usual_dmin)}};
#pragma unroll 1
    for (int i = 0; i < D_CANDIDATES; ++i) {
        const auto [of_d, of_dmin] = quasirandom_pair<D_FROM, D_TO, 100>(i);
        const SuperScales super_scales({nonzero_half(usual_d * of_d), nonzero_half(usual_dmin * of_dmin)});
        const ScaleMin fit = super_scales.fit(super_scales.nearest(group, own, ideal.scale));
        best.offer(super_scales.unit, sum_across<BLOCK_LANES>(own.at(group, fit)));
    }
    return SuperScales(best.choice);
}

struct Choice {
    QuadraticError quadratic;
    ScaleMin multipliers;
};

// Step 3.
DEVICE Choice choose_multipliers(const Group& group, const QuadraticError& swept, const SuperScales& super_scales) {
    const Real scale = swept.best_fit(group).scale;
    ArgMin<Choice> best = {{swept, super_scales.nearest(group, swept, scale)}};
    best.cost = swept.at(group, super_scales.fit(best.choice.multipliers));
#pragma unroll 1
    for (int steps = -1; steps <= 1; ++steps) {
        const ScaleMin probed = super_scales.fit(super_scales.nearest(group, swept, scale, steps));
        const QuadraticError found = QuadraticError::probe(group, probed);
        const ScaleMin multipliers = super_scales.nearest(group, found, probed.scale);
        best.offer({found, multipliers}, found.at(group, super_scales.fit(multipliers)));
    }
    return best.choice;
}

// Step 4: least squares for `d` and `dmin`. Rounding them to float16 may undo the gain, and then the old ones stay.
DEVICE ScaleMin refit(const Group& group, const Choice& choice, ScaleMin unit) {
    const auto& [quadratic, multipliers] = choice;
    const auto total = [](Real value) { return sum_across<BLOCK_LANES>(value); };
    const auto error = [&](ScaleMin units) { return total(quadratic.at(group, units * multipliers)); };
    // A group's mean decodes to `d * a - dmin * b`.
    const Real a = multipliers.scale * quadratic.mean_code, b = multipliers.minimum;
    const Real weighted_a = group.weight * a, weighted_b = group.weight * b;
    const Real aa = total(fused(weighted_a, a, multipliers.scale * multipliers.scale * quadratic.squares));
    const Real ax = total(fused(weighted_a, group.mean, multipliers.scale * quadratic.products));
    const Real ab = total(weighted_a * b), bb = total(weighted_b * b), bx = total(weighted_b * group.mean);
    const Real inverse_bb = bb > 0 ? reciprocal(bb) : 0, coupling = ab * inverse_bb;
    const Real d = saturated_half(fused(-coupling, bx, ax) / fused(-coupling, ab, aa));
    const ScaleMin fitted = {d, saturated_half(fused(d, ab, -bx) * inverse_bb)};
    return error(fitted) < error(unit) ? fitted : unit;
}

DEVICE bool encode(const Fragment& fragment, Block& block) {
    const Group group(fragment);
    const Real highest = highest_of_lane(fragment.x);
    const Real lowest = smaller(lowest_of_lane(fragment.x), GROUPS == 1 ? highest : 0);
    const QuadraticError swept = sweep(group, lowest, highest);
    ScaleMin unit, multipliers = {1, 1};
    if constexpr (GROUPS == 1) {
        unit = swept.best_fit(group);
    } else {
        const SuperScales super_scales = choose_super_scales(group, swept);
        const Choice choice = choose_multipliers(group, swept, super_scales);
        unit = refit(group, choice, super_scales.unit), multipliers = choice.multipliers;
    }

    const auto nearest = group.rounding(unit * multipliers);
    UnpackedBlock& unpacked = own_unpacked_block();
    unpacked.scales[own_group()] = truncated(multipliers.scale);
    unpacked.minimums[own_group()] = truncated(multipliers.minimum);
    for_own_values([&](int i) { unpacked.set_code(i, nearest.code(group.centered[i])); });
    finish(block, unpacked, unit.scale, unit.minimum);
    constexpr float REACH = LARGEST_HALF * TOP_MULTIPLIER;
    return !(magnitude(lowest) > REACH) && !(highest - lowest > REACH * TOP_CODE);
}
