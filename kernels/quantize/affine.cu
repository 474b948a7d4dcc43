// Evenly spaced levels with an offset: Q2_K, Q4_K and Q5_K, and with importance Q4_1 and Q5_1.
//
// The four steps are those of proportional.cuh, with a scale and a minimum wherever that has a scale.
#include "blocks.cuh"
#include "bowl.cuh"
#include "pack.cuh"

constexpr int TOP_MULTIPLIER = FIRST_MULTIPLIER + MULTIPLIERS - 1;

struct Pair {
    Real first, second;
};

// Pair `i` of a sequence that covers a square evenly, however many are taken. Both run `FROM` and `TO` some hundredths,
// but in pair 0 both are the `USUAL`.
template <int FROM, int TO, int USUAL>
DEVICE Pair scattered(u32 i) {
    const auto coordinate = [&](u32 step) {
        const Real fraction = from_bits(bits_of(1.0f) | (SIGN_BIT + i * step) >> 9) - 1;
        return i ? fused(fraction, (TO - FROM) / 100.0f, FROM / 100.0f) : Real(USUAL / 100.0f);
    };
    return {coordinate(0xc13fa9a9), coordinate(0x91e10da5)};  // 2^32 over the plastic number, and over its square
}

// Step 1. Each end of the group's range lies `SWEEP_FROM` to `SWEEP_TO` hundredths of a step beyond the outermost
// level. The first probe is that of plain rounding, and one more refines the best.
DEVICE Bowl sweep(const Group& group, Real lowest, Real highest) {
    Best<Bowl> best = {};
#pragma unroll 1
    for (int i = 0; i <= PROBES; ++i) {
        const auto [below, above] = scattered<SWEEP_FROM, SWEEP_TO, 0>(i);
        const Real scale = (highest - lowest) / (below + above + TOP_CODE);
        const Line line = i < PROBES ? Line{scale, -fused(below, scale, lowest)} : best.choice.lowest_point(group);
        const Bowl found = Bowl::probe(group, line);
        best.offer(found, found.at(group, found.lowest_point(group)));
    }
    return best.choice;
}

// The lines that a block's `d` and `dmin` allow. A point of it is a pair of integers.
struct Lattice {
    Line unit, inverse;

    DEVICE explicit Lattice(Line unit) : unit(unit), inverse{reciprocal(unit.scale), reciprocal(unit.minimum)} {}

    DEVICE Line line(Line point) const { return unit * point; }

    // The minimum makes up for the rounding of the scale.
    DEVICE Line nearest(const Group& group, const Bowl& bowl, Real scale, int steps_on = 0) const {
        const Real of_scale = clamped(nearest_integer(scale * inverse.scale) + steps_on, 0, TOP_MULTIPLIER);
        const Real minimum = bowl.best_minimum(group, unit.scale * of_scale);
        return {of_scale, clamped(nearest_integer(minimum * inverse.minimum), 0, TOP_MULTIPLIER)};
    }
};

// Step 2.
DEVICE Lattice choose_lattice(const Group& group, const Bowl& own) {
    const Line ideal = own.lowest_point(group);
    const Real usual_d = largest_across<BLOCK_LANES>(ideal.scale) * (1.0f / TOP_MULTIPLIER);
    const Real usual_dmin = largest_across<BLOCK_LANES>(ideal.minimum) * (1.0f / TOP_MULTIPLIER);
    Best<Line> best = {{storable_unit(usual_d), storable_unit(usual_dmin)}};
#pragma unroll 1
    for (int i = 0; i < D_CANDIDATES; ++i) {
        const auto [of_d, of_dmin] = scattered<D_FROM, D_TO, 100>(i);
        const Lattice lattice({storable_unit(usual_d * of_d), storable_unit(usual_dmin * of_dmin)});
        const Line line = lattice.line(lattice.nearest(group, own, ideal.scale));
        best.offer(lattice.unit, sum_across<BLOCK_LANES>(own.at(group, line)));
    }
    return Lattice(best.choice);
}

struct Choice {
    Bowl bowl;
    Line point;
};

// Step 3.
DEVICE Choice settle(const Group& group, const Bowl& swept, const Lattice& lattice) {
    const Real scale = swept.lowest_point(group).scale;
    Best<Choice> best = {{swept, lattice.nearest(group, swept, scale)}};
    best.cost = swept.at(group, lattice.line(best.choice.point));
#pragma unroll 1
    for (int steps = -1; steps <= 1; ++steps) {
        const Line probed = lattice.line(lattice.nearest(group, swept, scale, steps));
        const Bowl found = Bowl::probe(group, probed);
        const Line point = lattice.nearest(group, found, probed.scale);
        best.offer({found, point}, found.at(group, lattice.line(point)));
    }
    return best.choice;
}

// Step 4: least squares for `d` and `dmin`. Rounding them to float16 may undo the gain, and then the old ones stay.
DEVICE Line refit(const Group& group, const Choice& choice, Line unit) {
    const auto& [bowl, point] = choice;
    const auto total = [](Real value) { return sum_across<BLOCK_LANES>(value); };
    const auto error = [&](Line units) { return total(bowl.at(group, units * point)); };
    // A group's mean decodes to `d * a - dmin * b`.
    const Real a = point.scale * bowl.mean_code, b = point.minimum;
    const Real weighted_a = group.weight * a, weighted_b = group.weight * b;
    const Real aa = total(fused(weighted_a, a, point.scale * point.scale * bowl.squares));
    const Real ax = total(fused(weighted_a, group.mean, point.scale * bowl.products));
    const Real ab = total(weighted_a * b), bb = total(weighted_b * b), bx = total(weighted_b * group.mean);
    const Real inverse_bb = bb > 0 ? reciprocal(bb) : 0, coupling = ab * inverse_bb;
    const Real d = storable(fused(-coupling, bx, ax) / fused(-coupling, ab, aa));
    const Line fitted = {d, storable(fused(d, ab, -bx) * inverse_bb)};
    return error(fitted) < error(unit) ? fitted : unit;
}

DEVICE bool encode(const Share& share, Block& block) {
    const Group group(share);
    const Real highest = highest_of_lane(share.x), lowest = smaller(lowest_of_lane(share.x), GROUPS == 1 ? highest : 0);
    const Bowl swept = sweep(group, lowest, highest);
    Line unit, point = {1, 1};
    if constexpr (GROUPS == 1) {
        unit = swept.lowest_point(group);
    } else {
        const Lattice lattice = choose_lattice(group, swept);
        const Choice choice = settle(group, swept, lattice);
        unit = refit(group, choice, lattice.unit), point = choice.point;
    }

    const auto nearest = group.rounding(unit * point);
    Draft& draft = own_draft();
    draft.scales[own_group()] = truncated(point.scale), draft.minimums[own_group()] = truncated(point.minimum);
    for_own_values([&](int i) { draft.set_code(i, nearest.code(group.centered[i])); });
    finish(block, draft, unit.scale, unit.minimum);
    constexpr float REACH = LARGEST_HALF * TOP_MULTIPLIER;
    return !(magnitude(lowest) > REACH) && !(highest - lowest > REACH * TOP_CODE);
}
