// The types that need no search: a block's extremes fix its scale, and each value is rounded. The arithmetic is that of
// `gguf.quants.quantize`, step by step, since the bytes must be the same.
#include "blocks.cuh"
#include "pack.cuh"

// A scale with no finite inverse is stored as zero, so the codes do not matter. They are then those that gguf-py gets
// on x86, where an infinite number converts to 0.
struct Divisor {
    Real inverse;

    DEVICE explicit Divisor(Real d) : inverse(magnitude_bits(d) ? reciprocal(d) : 0) {}

    DEVICE int truncate(Real x, Real addend) const {
        return is_finite(inverse) ? truncated(x * inverse + addend) : 0;
    }

    DEVICE int round_half_away(Real x) const {
        constexpr float JUST_UNDER_HALF = 0x1.fffffep-2f;
        return truncate(x, is_negative(x) ? -JUST_UNDER_HALF : JUST_UNDER_HALF);
    }
};

// Q4_0 and Q5_0: the peak gets code 0.
DEVICE bool encode_from_peak(const Values& x, Block& block, UnpackedBlock& unpacked) {
    const Real d = peak_of_group(x) * (-1.0f / ZERO);
    const Divisor divisor(d);
    for_own_values([&](int i) { unpacked.set_code(i, min(divisor.truncate(x[i], ZERO + 0.5f), TOP_CODE)); });
    finish(block, unpacked, d);
    return fits_half(d);
}

// Q4_1 and Q5_1: the codes span the block's range.
DEVICE bool encode_from_range(const Values& x, Block& block, UnpackedBlock& unpacked) {
    const Real lowest = lowest_of_lane(x), d = (highest_of_lane(x) - lowest) / TOP_CODE;
    const Divisor divisor(d);
    for_own_values([&](int i) { unpacked.set_code(i, min(divisor.truncate(x[i] - lowest, 0.5f), TOP_CODE)); });
    finish(block, unpacked, d, -lowest);
    return fits_half(d) && fits_half(lowest);
}

// Q8_0 and the ternary types: the codes reach equally far to both sides.
DEVICE bool encode_symmetric(const Values& x, Block& block, UnpackedBlock& unpacked) {
    const Real d = magnitude(peak_of_group(x)) / (TOP_CODE - ZERO);
    const Divisor divisor(d);
    for_own_values([&](int i) { unpacked.set_code(i, divisor.round_half_away(x[i]) + ZERO); });
    finish(block, unpacked, d);
    return fits_half(d);
}

DEVICE bool encode(const Fragment& fragment, Block& block) {
    if constexpr (HAS_MINIMUM) return encode_from_range(fragment.x, block, own_unpacked_block());
    else if constexpr (2 * ZERO == TOP_CODE + 1) return encode_from_peak(fragment.x, block, own_unpacked_block());
    else return encode_symmetric(fragment.x, block, own_unpacked_block());
}
