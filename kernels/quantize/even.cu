// Evenly spaced levels around zero: Q3_K and Q6_K, and with importance Q4_0 and Q5_0.
#include "blocks.cuh"
#include "pack.cuh"
#include "proportional.cuh"

struct EvenLevels {
    static constexpr float OUTERMOST = -ZERO;
    static constexpr float OTHER_SIDE = ZERO > 8 ? OUTERMOST : ZERO - 1;  // among many levels, one more hardly matters

    const Fragment& fragment;

    DEVICE static Rounding<TOP_CODE> rounding(Real scale) { return {scale, scale * OUTERMOST}; }

    DEVICE Parabola probe(Real scale) const {
        const auto nearest = rounding(scale);
        Parabola parabola;
        for_own_values([&](int i) {
            parabola.add(fragment.x[i], fragment.weights[i], nearest.biased(fragment.x[i]) - (INTEGER_BIAS + ZERO));
        });
        return parabola;
    }
};

DEVICE bool encode(const Fragment& fragment, Block& block) {
    const Real peak = peak_of_group(fragment.x);
    const Scales scales = search(EvenLevels{fragment}, peak);
    const auto nearest = EvenLevels::rounding(scales.of_group());
    UnpackedBlock& unpacked = own_unpacked_block();
    unpacked.scales[own_group()] = truncated(scales.multiplier.number);
    for_own_values([&](int i) { unpacked.set_code(i, nearest.code(fragment.x[i])); });
    finish(block, unpacked, scales.d);
    return is_in_range<EvenLevels>(peak);
}
