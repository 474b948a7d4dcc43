// Evenly spaced levels around zero: Q3_K and Q6_K, and with importance Q4_0 and Q5_0.
#include "blocks.cuh"
#include "pack.cuh"
#include "proportional.cuh"

struct EvenLevels {
    static constexpr float OUTERMOST = -ZERO;
    static constexpr float OTHER_SIDE = ZERO > 8 ? OUTERMOST : ZERO - 1;  // among many levels, one more hardly matters

    const Share& share;

    DEVICE static Rounding<TOP_CODE> rounding(Real scale) { return {scale, scale * OUTERMOST}; }

    DEVICE Parabola probe(Real scale) const {
        const auto nearest = rounding(scale);
        Parabola parabola;
        for_own_values([&](int i) {
            parabola.add(share.x[i], share.weights[i], nearest.biased(share.x[i]) - (INTEGER_BIAS + ZERO));
        });
        return parabola;
    }
};

DEVICE bool encode(const Share& share, Block& block) {
    const Real peak = peak_of_group(share.x);
    const Scales scales = search(EvenLevels{share}, peak);
    const auto nearest = EvenLevels::rounding(scales.of_group());
    Draft& draft = own_draft();
    draft.scales[own_group()] = truncated(scales.multiplier.number);
    for_own_values([&](int i) { draft.set_code(i, nearest.code(share.x[i])); });
    finish(block, draft, scales.d);
    return is_in_range<EvenLevels>(peak);
}
